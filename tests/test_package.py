"""The shape of the package: which part may import which, and what is public."""

import ast
import re

import pytest

from tests.support import ROOT, run_python

PACKAGE = ROOT / "greenpool"
SOURCES = sorted(PACKAGE.rglob("*.py"))

#: Tools for gevent, which lie under every layer.
PLUMBING = {"forking", "hubs", "locking", "threads"}
#: Each part, and the parts below it.
MAY_IMPORT = {
    "forking": set(),
    "locking": set(),
    "inbox": {"locking"},
    "threads": {"inbox"},
    "hubs": {"inbox", "locking", "threads"},
    "lookups": set(),
    "balancing": {*PLUMBING},
    "core": {*PLUMBING, "lookups", "balancing"},
    "wire": {*PLUMBING, "lookups"},
    "makers": {*PLUMBING, "balancing", "core", "wire"},
    "http": {*PLUMBING, "core", "wire", "makers"},
    "integrations": {*PLUMBING, "balancing", "core", "wire", "makers", "http"},
    "testing": {*PLUMBING, "lookups", "balancing", "core", "wire", "makers", "http"},
    "__main__": {"testing"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def public_names():
    for path in SOURCES:
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                yield from ast.literal_eval(node.value)


def test_imports_point_one_way():
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in SOURCES
        if (part := part_of(path)) != "__init__"
        for name in imports_of(path)
        if name.startswith("greenpool.") and name.split(".")[1] not in MAY_IMPORT[part] | {part}
    ]
    assert wrong == []


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def modules_imported_by(path, modules):
    for name in imports_of(path):
        yield from [found for found in (name, name.rpartition(".")[0]) if found in modules][:1]


def test_no_import_cycle_has_more_than_two_modules():
    """Imports that are only for types, or inside functions, count too."""
    modules = {module_of(path): path for path in SOURCES}
    reaches = {name: set(modules_imported_by(path, modules)) for name, path in modules.items()}
    for via in modules:
        for reached in reaches.values():
            if via in reached:
                reached |= reaches[via]
    assert "greenpool.core.state" in reaches["greenpool.core.router"]
    cycles = {frozenset(o for o in reaches[name] if name in reaches[o]) for name in modules}
    assert [sorted(cycle) for cycle in cycles if len(cycle) > 2] == []


@pytest.mark.parametrize("name", ["inventory", "waiters", "overload", "connect_policy", "upkeep"])
def test_policy_uses_neither_gevent_nor_a_clock(name):
    names = imports_of(PACKAGE / "core" / f"{name}.py")
    assert [name for name in names if re.match(r"gevent|time|greenpool.hubs", name)] == []


def test_the_core_knows_nothing_of_sockets():
    names = {name for path in SOURCES if part_of(path) == "core" for name in imports_of(path)}
    assert {name for name in names if re.search(r"socket|ssl|urllib3|http", name)} == set()


@pytest.mark.parametrize(("folder", "pattern"), [("docs", "*.md"), ("tests", "*.py")])
def test_every_public_name_appears_in(folder, pattern):
    text = " ".join(path.read_text("utf-8") for path in (ROOT / folder).rglob(pattern))
    names = set(public_names())
    assert "URIPool" in names
    assert names - set(re.findall(r"\w+", text)) == set()


def test_every_annotation_can_be_evaluated():
    """``inspect.signature`` does that, and so do mocks and tracers that wrap a function."""
    source = """
        from gevent import monkey; monkey.patch_all()
        import annotationlib, importlib, inspect, pkgutil, typing
        import django.conf, greenpool

        django.conf.settings.configure()
        checked = 0
        for found in pkgutil.walk_packages(greenpool.__path__, "greenpool."):
            if found.name.endswith(("__main__", ".postgis.base")):  # one runs, and one needs GDAL
                continue
            module = importlib.import_module(found.name)
            own = [x for x in vars(module).values() if getattr(x, "__module__", "") == found.name]
            own += [x for kind in filter(inspect.isclass, own) for x in vars(kind).values()]
            for thing in own:
                if inspect.isclass(thing) or inspect.isfunction(thing):
                    checked += len(annotationlib.get_annotations(thing))
                if inspect.isfunction(thing) and thing.__module__ == found.name:
                    typing.get_type_hints(thing)  # which also evaluates those in quotes
        print(checked)
    """
    assert int(run_python(source)) > 1000


@pytest.mark.parametrize(
    "use",
    [
        "greenpool.patch_urllib3",
        "greenpool.makers.Http2Maker",
        "greenpool.testing.HTTPMock",
        "SocketMaker(ssl_context=context)",
    ],
)
def test_greenlets_can_share_a_first_use_whose_import_yields(use):
    """An import yields when it waits for another thread's, or when it logs a warning."""
    source = f"""
        from gevent import monkey; monkey.patch_all()
        import ssl, sys
        import gevent, greenpool.testing
        from greenpool.makers import SocketMaker

        def pause(event, args):
            if event == "import" and args[0] == "greenpool.wire.contexts":
                print("paused")
                gevent.sleep(0.01)

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        sys.addaudithook(pause)
        gevent.joinall([gevent.spawn(lambda: {use}) for _ in range(3)], raise_error=True)
    """
    assert run_python(source) == "paused\n"


def test_no_lazy_import_is_used_outside_annotations():
    """While one greenlet resolves it, another of the same thread gets ``ImportCycleError``."""
    lazy = [
        line
        for path in SOURCES
        for line in path.read_text("utf-8").splitlines()
        if line.startswith("lazy ")
    ]
    assert lazy == ["lazy from ssl import SSLContext"]
