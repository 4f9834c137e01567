"""Keeps torch from serving a graph that it cached before an op was changed. Its keys hold only the op's name."""

import dataclasses
import hashlib

import libcst as cst

from ..scene import Scene, Step
from ..syntax.patch import Patch, statements
from ..syntax.source import Source, dotted, each_in
from ..syntax.spelling import string
from . import wrappers
from .registrations import calls_in

_TAG = "torch.compiler.config.cache_key_tag"


def with_new_cache_key(step: Step, op: str, scene: Scene) -> Step:
    """Return the step, with a further edit if the op's graphs would otherwise keep their keys."""
    draft = step.draft
    paths = [path for path in draft.edited if draft.content(path) != scene.draft.content(path)]
    registrations = [(source, call) for source in map(draft.source, paths) for call in calls_in(source, op)]
    makers = {wrappers.imported_as(call.func, source): (source, call) for source, call in registrations}
    if makers.keys() & {"compilecheck.custom_op", "compilecheck.jit_op"}:
        return step
    if wrappers.TORCHS in makers and not scene.plain:
        source, call = makers[wrappers.TORCHS]
        draft = wrappers.switched(draft, source, [call])
        note = "It is now a `compilecheck.custom_op`, so that torch's caches do not serve a graph from before."
    else:
        draft = draft.patched(_tagging(draft.source(paths[0]), op))
        note = "The new `cache_key_tag` keeps torch's caches from serving a graph from before."
    return dataclasses.replace(step, draft=draft, edit=dataclasses.replace(step.edit, notes=(*step.edit.notes, note)))


def _tagging(source: Source, op: str) -> Patch:
    patch = Patch(source)
    patch.need("torch")
    tag = string(f" {op}={hashlib.sha256(source.module.bytes).hexdigest()[:8]}", source)
    for line in each_in(source.module, cst.AugAssign):
        if dotted(line.target) == _TAG and f" {op}=" in source.code(line.value):
            patch.replace(line.value, cst.parse_expression(tag))
            return patch
    anchor = next(iter([*calls_in(source, op), *each_in(source.module, cst.FunctionDef)]))
    patch.define_before(anchor, statements(f"# torch's caches know an op only by its name.\n{_TAG} += {tag}"))
    return patch
