"""Chooses the lines to quote for a faulty value, which need not be those that JAX has for it."""

import ast
import linecache
from collections.abc import Iterator
from typing import Any

from rsdist.planning.check import rings
from rsdist.planning.check.matching import Matching
from rsdist.planning.check.nodes import Node
from rsdist.planning.check.results import last_bits
from rsdist.planning.check.sites import Site


def place(node: Node, ranks: Matching) -> Site:
    """Its site; or where Python computes its number, pairs or turns; or the call of its helper."""
    if rings.stops_early(node, ranks):
        return _loop(node.site) or node.site
    is_number = ranks.has_other_literals(node) and (last_bits(node.array) or node.is_constant)
    is_passed = all(x.site.line != node.site.line and not ranks.matches[x] for x in node.operands)
    is_count = node.name == "iota" and ranks.matches[node]
    if is_number or is_count or (node.name == "ppermute" and is_passed):
        calls = (node.site, *node.site.callers) if node.name in ("mul", "div") else [node.site]
        return next(filter(None, (_definition(x, ranks) for x in calls)), ranks.call(node))
    given = [x for x in node.operands if ranks.is_partial(x) and x.is_gradient]
    given = [x for x in given if x.site.line != node.site.line]
    if given and not node.site.backward and "psum" not in node.primitives:
        # A helper cannot know that its gradients are yet to be summed.
        maps = (x.site for x in ranks.matches if x.name == "shard_map")
        shared = {x.line for x in (Site(), *maps, *given[0].site.callers)}
        return [node.site, *(x for x in node.site.callers if x.line not in shared)][-1]
    return ranks.call(node)


def _definition(site: Site, ranks: Matching) -> Site | None:
    """What assigns an operand of the expression in Python alone, unless its first use is right."""
    file, line = site.filename or "", site.lineno or 0
    traced = {y.line for x in ranks.matches for y in (x.site, *x.site.callers)}
    wrong = {x.site.line for x in ranks.matches if ranks.is_off(x) and ranks.has_other_literals(x)}
    wrong |= {y.line for x in ranks.matches if x.site.line in wrong for y in x.site.callers}
    around = (x for x in ast.walk(_tree(file)) if type(x) is ast.FunctionDef and line in _lines(x))
    parts = [*ast.walk(next(around, ast.Pass()))]
    here = (x for x in parts if isinstance(x, ast.expr) and x.lineno == line)
    names = {y for x in here if (x.col_offset, x.end_col_offset) == site.columns for y in _names(x)}
    for given in sorted((x for x in parts if type(x) is ast.Assign), key=lambda x: -x.lineno):
        name, value, end = ast.unparse(given.targets[0]), given.value, _lines(given)[-1]
        is_python = not any((file, x) in traced for x in _lines(given))
        # The size of an axis is right for other uses, whatever this one does with it.
        is_size = type(value) is ast.Call and ast.unparse(value.func).endswith("size")
        if name in names and end < line and is_python and not is_size:
            uses = (x.lineno for x in parts if type(x) is ast.Name and x.id == name)
            if (file, min(x for x in uses if x > end)) in {site.line, *wrong}:
                return Site(file, given.lineno)
    return None


def _loop(site: Site) -> Site | None:
    """The nearest loop around it, in Python or in JAX."""
    for file, line in (x.line for x in (site, *site.callers) if x.filename):
        parts = (x for x in ast.walk(_tree(file)) if isinstance(x, ast.For | ast.Call))
        for loop in reversed([x for x in parts if line in _lines(x)]):
            if isinstance(loop, ast.For) or ast.unparse(loop.func).endswith(("scan", "_loop")):
                return Site(file, loop.lineno)
    return None


def _tree(filename: str | None) -> ast.Module:
    return ast.parse("".join(linecache.getlines(filename or "")))


def _names(expression: ast.expr, is_outermost: bool = True) -> Iterator[str]:
    """The variables in a formula, or among a call's arguments."""
    match expression:
        case ast.Name(name):
            yield name
        case ast.BinOp(left, _, right):
            yield from (*_names(left, False), *_names(right, False))
        case ast.Call(_, args, keywords) if is_outermost:
            yield from (x.id for x in [*args, *(y.value for y in keywords)] if type(x) is ast.Name)


def _lines(statement: Any) -> range:
    return range(statement.lineno, statement.end_lineno + 1)
