from fanjoin.cli import main

main()
