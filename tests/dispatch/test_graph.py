from collections import Counter

from hypothesis import strategies as st

from fanjoin.dispatch.graph import Circular, Graph, Skip, Start
from support.sampling import for_all


def test_a_node_starts_when_its_last_input_succeeds():
    graph = Graph()
    assert graph.add("a", []) + graph.add("b", []) == [Start("a"), Start("b")]
    assert graph.add("c", ["a", "b", "a"]) == []
    assert graph.succeed("b") == []
    assert graph.succeed("a") == [Start("c")]
    assert graph.add("d", ["a"]) == [Start("d")]


def test_a_failure_skips_all_that_depends_on_it_even_later():
    graph = Graph()
    graph.add("a", [])
    graph.add("b", ["a"])
    graph.add("c", ["b"])
    assert graph.fail("a") == [Skip("b", "a"), Skip("c", "b")]
    assert graph.add("d", ["c"]) == [Skip("d", "c")]


def test_closing_refuses_the_cycle_and_skips_what_hangs_on_it():
    graph = Graph()
    for node, inputs in {"tail": ["a"], "a": ["b"], "b": ["a"], "free": [], "next": ["free"]}.items():
        graph.add(node, inputs)
    assert graph.close() == [Circular("a"), Circular("b"), Skip("tail", "a")]
    assert graph.succeed("free") == [Start("next")]


def test_a_long_chain_needs_no_recursion():
    graph = Graph()
    for node in range(50_000):
        graph.add(node, [node - 1] if node else [])
    assert len(graph.fail(0)) == 49_999


@for_all(st.data(), examples=500)
def test_any_graph_and_finish_order_gives_each_node_one_command_at_the_right_moment(data):
    size = data.draw(st.integers(1, 10))
    inputs = [data.draw(st.lists(st.integers(0, size - 1), max_size=3)) for _ in range(size)]
    lenient = data.draw(st.sets(st.integers(0, size - 1), max_size=3))
    graph, commanded, running, succeeded, failed = Graph(), Counter(), [], set(), set()

    def may_start(node):
        return set(inputs[node]) <= (succeeded | failed if node in lenient else succeeded)

    def obey(commands, added):
        for command in commands:
            commanded[command.node] += 1
            if isinstance(command, Start):
                assert may_start(command.node)
                running.append(command.node)
            else:
                assert isinstance(command, Circular) or command.cause in failed & set(inputs[command.node])
                failed.add(command.node)
        assert all(commanded[node] for node in range(added) if may_start(node))

    def finish_one(added):
        node = running.pop(data.draw(st.integers(0, len(running) - 1)))
        went_well = data.draw(st.integers(0, 4))
        (succeeded if went_well else failed).add(node)
        obey(graph.succeed(node) if went_well else graph.fail(node), added)

    for node in range(size):
        obey(graph.add(node, inputs[node], lenient=node in lenient), node + 1)
        while running and data.draw(st.booleans()):
            finish_one(node + 1)
    obey(graph.close(), size)
    while running:
        finish_one(size)
    assert commanded == Counter(range(size))


def test_a_waiting_node_can_be_given_more_inputs():
    graph = Graph()
    graph.succeed("done")
    graph.add("c", ["a"])
    assert graph.extend("c", ["a", "b", "b", "done"]) == []
    assert (graph.succeed("a"), graph.succeed("b")) == ([], [Start("c")])
    assert graph.extend("c", ["late"]) + graph.succeed("late") == []


def test_a_further_input_that_has_failed_skips_a_node_unless_it_is_lenient():
    graph = Graph()
    graph.fail("failed")
    graph.add("strict", ["a"])
    graph.add("tail", ["strict"])
    graph.add("lenient", ["a"], lenient=True)
    assert graph.extend("strict", ["failed"]) == [Skip("strict", "failed"), Skip("tail", "strict")]
    assert graph.extend("lenient", ["failed"]) + graph.succeed("a") == [Start("lenient")]


def test_a_further_input_may_close_a_cycle():
    graph = Graph()
    graph.add("a", ["running"])
    graph.add("b", ["a"])
    graph.extend("a", ["b"])
    assert graph.close() == [Circular("a"), Circular("b")]


@for_all(st.data(), examples=300)
def test_asking_about_one_node_agrees_with_the_plain_search_however_the_graph_changes(data):
    graph, nodes, running = Graph(), st.integers(0, 7), []
    for node in data.draw(st.permutations(range(8))):
        commands = graph.add(node, data.draw(st.lists(nodes, max_size=3)))
        if running and data.draw(st.booleans()):
            commands += data.draw(st.sampled_from([graph.succeed, graph.fail]))(running.pop())
        running += [each.node for each in commands if isinstance(each, Start)]
        for one, other in data.draw(st.lists(st.tuples(nodes, nodes), max_size=6)):
            assert graph.waits_for_one(one, other) == graph.waits_for(one, {other})
