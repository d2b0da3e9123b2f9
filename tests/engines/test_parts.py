"""The table by which a plugin checks and wraps the parts of a server."""

import sys
import types

import pytest

from ulens_fast.engines.parts import Part, SelfCheckError, checking, require_parts

STEP = Part("server:Runner.step", ("batch", "greedy"))


@pytest.fixture
def server(monkeypatch):
    class Runner:
        def step(self, added_later, batch, *, greedy=False):
            return added_later, batch, greedy

    module = types.ModuleType("server")
    module.Runner = Runner
    monkeypatch.setitem(sys.modules, "server", module)
    return module


def test_a_release_is_refused_by_each_part_that_differs(server):
    require_parts([STEP], "Server 2")
    changed = [Part("server:Runner.gone"), Part("no_server:f"), STEP._replace(takes=("rows",))]
    with pytest.raises(NotImplementedError) as refusal:
        require_parts([STEP, *changed], "Server 2")
    assert str(refusal.value).startswith(
        "ulens_fast cannot serve with Server 2: it has no server:Runner.gone; it has no "
        "no_server:f; its server:Runner.step has no argument rows."
    )


def test_arguments_are_found_and_changed_by_name(server):
    STEP.wrap(lambda proceed, batch, greedy: proceed(batch=batch + 1, greedy=not greedy))
    assert server.Runner().step("x", 1) == ("x", 2, True)
    assert server.Runner().step("x", greedy=True, batch=1) == ("x", 2, False)
    assert STEP.fault() is None


def test_one_instance_is_wrapped_or_replaced_alone(server):
    wrapped, replaced, other = server.Runner(), server.Runner(), server.Runner()
    STEP.wrap(lambda proceed, batch, greedy: (batch, proceed()), wrapped)
    STEP.replace(lambda added_later, batch, greedy=False: "replaced", replaced)
    results = [runner.step("x", 1) for runner in (wrapped, replaced, other)]
    assert results == [(1, ("x", 1, False)), "replaced", ("x", 1, False)]


def test_a_replacement_must_have_each_argument_in_its_place(server):
    with pytest.raises(SelfCheckError, match=r"step takes \['added_later', 'batch', 'greedy'\]"):
        STEP.replace(lambda self, batch, added_later, greedy: "replaced")
    assert server.Runner().step("x", 1) == ("x", 1, False)


def test_a_hook_for_a_registry_finds_its_arguments_by_name(server):
    hook = STEP.hook(lambda proceed, batch, greedy: proceed(batch=batch + 1))
    assert hook(server.Runner.step, server.Runner(), "x", batch=1) == ("x", 2, False)


def test_a_passing_wrapper_goes_after_an_error_too(server):
    with pytest.raises(ZeroDivisionError), STEP.wrapping(lambda *_: 1 / 0):
        server.Runner().step("x", 1)
    assert server.Runner().step("x", 1) == ("x", 1, False)


@pytest.mark.parametrize("kind", [SelfCheckError, AttributeError, ImportError, TypeError])
def test_a_failed_check_names_the_release_and_what_was_checked(kind):
    message = "Server 2: in the check of the rows, none came"
    with pytest.raises(NotImplementedError, match=message), checking("the rows", "Server 2"):
        raise kind("none came")


def test_an_operators_mistake_is_not_blamed_on_the_release():
    with pytest.raises(ValueError, match=r"^no such space$"), checking("the config", "Server 2"):
        raise ValueError("no such space")
