"""Reading model text as it streams: in linear time, alike however it is cut, and evaluating nothing."""
