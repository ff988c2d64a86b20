import ast
import re
from pathlib import Path

from tercet_server.cli.settings import Settings, flag_of

ROOT = Path(__file__).parent.parent


def test_each_guarantee_names_a_test_that_exists():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    assert named
    assert named <= set(re.findall(r"def (test_\w+)", sources))


def test_the_table_of_settings_has_every_flag_with_its_default():
    page = (ROOT / "docs/running.md").read_text()
    defaults = dict(re.findall(r"^\| `(MODEL|--[\w-]+)` \| `?(.*?)`? \|", page, re.MULTILINE))
    assert sorted(defaults) == sorted(map(flag_of, Settings.model_fields))
    for name, field in Settings.model_fields.items():
        if field.default not in (None, [], False) and name != "defaults":
            default = field.default[0] if name == "model" else field.default
            assert defaults[flag_of(name)] == str(default)


def test_every_link_leads_somewhere():
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page.name, path, anchor)


def test_each_benchmark_that_a_page_cites_exists():
    pages = "".join(page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
    named = set(re.findall(r"python -m bench[ .]([a-z_]+)", pages))
    assert named
    assert named <= {path.stem for path in ROOT.glob("bench/*.py")}


def test_each_file_and_name_that_the_architecture_page_cites_exists():
    sources = [
        path for top in ("server", "engine", "kernels") for path in (ROOT / top).rglob("*.py")
    ]
    page = (ROOT / "docs/architecture.md").read_text()
    for name in set(re.findall(r"`([\w/]+\.py)`", page)):
        assert any(path.match(name) for path in sources), name
    classes = {
        node.name: ast.unparse(node)
        for path in sources
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    }
    members = set(re.findall(r"`([A-Z]\w+)\.(\w+)`", page))
    assert members
    for owner, member in members:
        assert re.search(rf"(def |self\.){member}\b", classes[owner]), (owner, member)
