"""Removes `evolve.record` from a user's file, because a kernel may not import evolve."""

import re

import libcst as cst
from libcst.metadata import MetadataWrapper, QualifiedNameProvider


def without_recorders(module: cst.Module) -> cst.Module:
    """Return a module without its uses of `evolve.record`, as a decorator or as a call."""
    if "evolve" not in (code := module.code) or not re.search(r"\brecord\b", code):
        return module
    return MetadataWrapper(module).visit(_Unwrapper())


class _Unwrapper(cst.CSTTransformer):
    """Replaces each recorded function with the function itself."""

    METADATA_DEPENDENCIES = (QualifiedNameProvider,)

    def leave_Decorator(
        self, original_node: cst.Decorator, updated_node: cst.Decorator
    ) -> cst.Decorator | cst.RemovalSentinel:
        return cst.RemoveFromParent() if self._is_record(original_node.decorator) else updated_node

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        wraps = updated_node.args and self._is_record(original_node.func)
        return updated_node.args[0].value if wraps else updated_node

    def _is_record(self, node: cst.BaseExpression) -> bool:
        return any(
            qualified.name == "evolve.record"
            for qualified in self.get_metadata(QualifiedNameProvider, node, set())
        )
