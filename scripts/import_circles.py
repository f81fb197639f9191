#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Fails if modules of a Rust crate import one another in a circle.

A path counts as an import of the module that defines the item, through any re-exports and through the type aliases of
lib.rs. A module and its descendants may use one another, and stand together towards their siblings. Tests do not count.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

Name = tuple[str, ...]
Seen = frozenset[tuple[Name, Name]]
# For each module, the siblings that it imports, each with one place where it does.
Graph = dict[Name, dict[Name, str]]

NOT_CODE = re.compile(r'''//[^\n]*|/\*.*?\*/|\b[bc]?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])\'''',
                      re.DOTALL)
TOKEN = re.compile(r"\w+|::|\S")
DEFINES = {"struct", "enum", "union", "trait", "type", "fn", "const", "static"}
TEST_ATTRIBUTES = re.compile(r"\bcfg \( test \)|\bkunit_tests\b")


@dataclass
class Module:
    file: Path
    imports: dict[str, Name] = field(default_factory=dict)
    globs: list[Name] = field(default_factory=list)
    items: set[str] = field(default_factory=set)
    aliases: dict[str, list[Name]] = field(default_factory=dict)
    paths: list[tuple[Name, int]] = field(default_factory=list)


class Tokens:
    def __init__(self, file: Path) -> None:
        code = NOT_CODE.sub(lambda match: "\n" * match[0].count("\n") or " ", file.read_text())
        self._tokens: list[tuple[str, int]] = [
            (token, number) for number, line in enumerate(code.split("\n"), 1) for token in TOKEN.findall(line)]
        self._at = 0
        self.line = 1

    def peek(self, ahead: int = 0) -> str:
        at = self._at + ahead
        return self._tokens[at][0] if at < len(self._tokens) else ""

    def take(self) -> str:
        token, self.line = self._tokens[self._at]
        self._at += 1
        return token

    def accept(self, token: str) -> bool:
        return self.peek() == token and bool(self.take())

    def group(self, opening: str, closing: str) -> list[str]:
        """Takes all up to the bracket that closes one which has been taken."""
        taken, depth = [], 1
        while depth:
            taken.append(self.take())
            depth += (taken[-1] == opening) - (taken[-1] == closing)
        return taken

    def path(self, first: str) -> Name:
        path = [first]
        while self.peek() == "::" and self.peek(1).isidentifier():
            self.take()
            path.append(self.take())
        return tuple(path)


class Crate:
    def __init__(self, root: Path) -> None:
        self._modules: dict[Name, Module] = {}
        self._macros: dict[str, Name] = {}
        self._directory = root.parent
        self._read((), root, Tokens(root))

    def _read(self, name: Name, file: Path, tokens: Tokens) -> None:
        module = self._modules[name] = Module(file)
        depth, is_test = 0, False
        alias: list[Name] | None = None
        while tokens.peek() and depth >= 0:
            token = tokens.take()
            depth += (token == "{") - (token == "}")
            if token in (";", "{"):
                alias, is_test = None, False
            elif token == "#" and tokens.accept("["):
                is_test |= bool(TEST_ATTRIBUTES.search(" ".join(tokens.group("[", "]"))))
            elif token == "mod" and tokens.peek().isidentifier():
                self._read_child((*name, tokens.take()), file, tokens, is_test)
                is_test = False
            elif token == "use" and tokens.peek() != "<":
                self._read_use(module, tokens, ())
            elif token == "macro_rules" and tokens.accept("!"):
                self._macros[tokens.take()] = name
            elif token in DEFINES and depth == 0:
                module.items.add(tokens.peek())
                if token == "type" and not name:
                    alias = module.aliases[tokens.take()] = []
            elif token.isidentifier():
                path = tokens.path(token)
                if alias is not None:
                    alias.append(path)
                if len(path) > 1:
                    module.paths.append((path, tokens.line))

    def _read_child(self, name: Name, file: Path, tokens: Tokens, is_test: bool) -> None:
        is_inline = tokens.take() == "{"
        if is_inline and is_test:
            tokens.group("{", "}")
        elif is_inline:
            self._read(name, file, tokens)
        elif not is_test:
            stem = self._directory.joinpath(*name)
            file = stem / "mod.rs" if (stem / "mod.rs").exists() else stem.with_suffix(".rs")
            self._read(name, file, Tokens(file))

    def _read_use(self, module: Module, tokens: Tokens, prefix: Name) -> None:
        tokens.accept("$")
        if tokens.accept("::"):
            prefix = ("",)
        if tokens.accept("{"):
            while not tokens.accept("}"):
                self._read_use(module, tokens, prefix)
                tokens.accept(",")
        elif tokens.accept("*"):
            module.globs.append(prefix)
            module.paths.append((prefix, tokens.line))
        else:
            path = prefix + tokens.path(tokens.take())
            if tokens.accept("::"):
                self._read_use(module, tokens, path)
                return
            path = path[:-1] if path[-1] == "self" else path
            module.imports[tokens.take() if tokens.accept("as") else path[-1]] = path
            module.paths.append((path, tokens.line))

    def _resolve(self, at: Name, path: Name, seen: Seen = frozenset(), is_guess: bool = False) -> Iterator[Name]:
        """The modules of this crate that a path, as written in the module `at`, leads to.

        A path through a glob is only a guess. Any other is taken at its word, since macros declare items unseen.
        """
        if not path:
            yield at
            return
        if (at, path[:1]) in seen:
            return
        module, first, rest = self._modules[at], path[0], path[1:]
        deeper = seen | {(at, path[:1])}
        relative = {"crate": (), "super": at[:-1], "self": at}
        if first in relative:
            yield from self._resolve(relative[first], rest, seen, is_guess)
        elif (*at, first) in self._modules:
            found = list(self._resolve((*at, first), rest, seen, is_guess))
            yield from found if found or is_guess else [(*at, first)]
        elif first in module.imports and module.imports[first] != (first,):
            yield from self._resolve(at, module.imports[first] + rest, deeper)
        elif first in module.aliases:
            for part in module.aliases[first]:
                yield from self._resolve(at, part, deeper)
        elif first in module.items:
            yield at
        elif first in self._macros and not rest:
            yield self._macros[first]
        else:
            for glob in module.globs:
                yield from self._resolve(at, glob + path, deeper, is_guess=True)

    def graph(self) -> Graph:
        graph: Graph = {}
        for name, module in self._modules.items():
            for path, line in module.paths:
                for target in self._resolve(name, path):
                    fork = next((at + 1 for at, pair in enumerate(zip(name, target)) if pair[0] != pair[1]), 0)
                    if fork:
                        place = f"{module.file}:{line}: {'::'.join(path)}"
                        graph.setdefault(name[:fork], {}).setdefault(target[:fork], place)
        return graph


def circles(graph: Graph) -> list[list[Name]]:
    """The groups of modules that can all reach one another."""
    def reachable(start: Name) -> set[Name]:
        found: set[Name] = set()
        pending = [start]
        while pending:
            new = graph.get(pending.pop(), {}).keys() - found
            found |= new
            pending += new
        return found

    reach = {name: reachable(name) for name in graph}
    groups = {frozenset(other for other in reach[name] if name in reach.get(other, ())) for name in graph}
    return sorted(sorted(group) for group in groups if group)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crates", nargs="+", type=Path, help="a crate's lib.rs, or the directory that has it")
    status = 0
    for given in parser.parse_args().crates:
        root = given / "lib.rs" if given.is_dir() else given
        graph = Crate(root).graph()
        for circle in circles(graph):
            status = 1
            print(f"{root.parent}: a circle of imports among {', '.join('::'.join(name) for name in circle)}")
            for name in circle:
                for target in circle:
                    if target in graph[name]:
                        print(f"    {name[-1]} -> {target[-1]}: {graph[name][target]}")
    return status


if __name__ == "__main__":
    sys.exit(main())
