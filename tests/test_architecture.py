"""The shape of the source, which docs/architecture.md describes."""

import ast
import graphlib
from collections import Counter

from ctrlr.config.options import options_of
from ctrlr.config.train import TrainOptions
from ctrlr.io.formats import FORMATS
from ctrlr.persistence.schema import StoredOptions
from ctrlr.registry import EXPORTS, LOSSES, MODELS, OPTIMIZERS
from tests.conftest import ROOT

TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for path in (ROOT / "ctrlr").rglob("*.py")
}
NAMES = {*MODELS, *OPTIMIZERS, *LOSSES, *EXPORTS, *FORMATS}


def is_about_kernels(node):
    """--kernel linear names a kernel function, not the linear model."""
    return any(getattr(part, "attr", None) == "kernel" for part in ast.walk(node))


def test_no_code_branches_on_the_name_of_a_model_optimizer_loss_or_format():
    found = []
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare | ast.MatchValue) and not is_about_kernels(node):
                words = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                found += [f"{module}:{node.lineno}"] * bool(words & NAMES)
    assert found == []


def test_no_list_of_such_names_stands_outside_the_registries():
    found = []
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Tuple | ast.List | ast.Set):
                words = {part.value for part in node.elts if isinstance(part, ast.Constant)}
                found += [f"{module}:{node.lineno}"] * (len(words & NAMES) > 1)
    assert [place for place in found if not place.startswith("ctrlr.io.formats:")] == []


def test_imports_make_no_circle_not_even_within_functions_or_for_types():
    imports = {}
    for module, tree in TREES.items():
        named = {
            f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in TREES else node.module
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        # The package itself only offers the public API, lazily.
        imports[module] = named & TREES.keys() - {"ctrlr"}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(TREES)


def test_a_public_type_name_means_one_thing():
    names = Counter(
        node.name
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_schema_stores_every_training_option():
    assert set(StoredOptions.__struct_fields__) == set(options_of(TrainOptions))
