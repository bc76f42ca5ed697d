"""Turns a cell into plain Python, in the exporting process. Its layout and comments are kept.

Every magic is either translated or left as a comment with a note; none disappears unsaid.
"""

from __future__ import annotations

import ast
import builtins
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field

from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter

from nbddp._errors import NbddpError
from nbddp._export.translate.notebook import Cell
from nbddp._export.translate.source_edits import commented, replace_spans
from nbddp._objects.table import PROVIDED
from nbddp._options import CellOptions, hoist_magic, parse_cell_line

#: What the translations call the runtime. The writer picks another name if the notebook uses this one.
RUNTIME = "__nbddp_script__"

_TRANSPARENT = ("time", "capture", "prun")
_SHELLS = ("bash", "sh")
_SHELL_ALIASES = ("ls", "ll", "cat", "cp", "mv", "rm", "rmdir", "mkdir", "pwd")
_INSTALLERS = ("pip", "conda", "mamba", "micromamba", "uv")
#: One command of a shell line that installs or removes packages, with its redirections and the pipes on either side.
_INSTALLS = re.compile(
    r"""(?mx) (^|;|&&|\|\|) [ \t]* (yes\ *\|\ *)? (\w+=\S*\ +|sudo\ +|uv\ +|\S+\ +-m\ +)*
    (\S*/)? (pip[\d.]*|conda|(micro)?mamba|apt(-get)?) (\ +-\S+)* \ +(install|uninstall|remove|purge|update|upgrade)\b
    ("[^"]*" | '[^']*' | \\\n | [^;&|\n] | (?<![&|])[&|](?![&|]))*"""
)
_INSTALL_FIRST = "install the packages before you start the script."
_AUTOMAGIC = re.compile(rf"({'|'.join([*_SHELL_ALIASES, *_INSTALLERS, 'cd', 'env', 'run', 'time', 'load_ext'])})\b.*")
_ALWAYS_BOUND = frozenset({*PROVIDED, *dir(builtins)})
#: Options that only concern the notebook, with a value that only the running notebook knows.
_COMPUTED_OPTION = re.compile(r"(-n|--nprocs|--nproc.per.node|--devices|--show|--timeout)[ =]*(\{[^}]*\}|\$\w+)")


@dataclass
class Code:
    cell: Cell
    source: str = ""
    tree: ast.Module = field(default_factory=lambda: ast.Module([], []))
    #: None for a plain cell.
    options: CellOptions | None = None
    #: The standard modules that the translations use.
    modules: set[str] = field(default_factory=set)


def translate(cell: Cell, variables: Collection[str]) -> Code:
    """`variables` are the names that earlier cells bind: `$HOME` is the shell's unless the notebook has a `HOME`."""
    code = Code(cell)
    if cell.skipped:
        cell.note("it is tagged skip-execution, so it is left out.")
        code.source = commented(cell.source)
        return code
    code.source = _Translator(code, set(variables)).cell(cell.source).strip("\n")
    code.tree = _parse(cell, code.source)
    return code


def _parse(cell: Cell, source: str) -> ast.Module:
    try:
        compile(source, "<cell>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return ast.parse(source)
    except SyntaxError as error:
        line = "".join(source.split("\n")[(error.lineno or 1) - 1 :][:1]).strip()
        raise cell.error(f"SyntaxError: {error.msg}, in `{line[:200]}`. Fix or remove the cell.") from None
    except (ValueError, RecursionError) as error:
        raise cell.error(f"it is not valid Python: {error}.") from None


class _Translator:
    def __init__(self, code: Code, variables: set[str]) -> None:
        self._code, self._cell, self._variables = code, code.cell, variables

    def cell(self, source: str) -> str:
        source = "".join(hoist_magic(source.splitlines(keepends=True)))
        head, _, body = source.lstrip().partition("\n")
        if not head.startswith("%%") or head.rstrip().endswith("?"):
            return self._lines(source)
        name, line = [*head[2:].split(None, 1), "", ""][:2]
        if name == "ddp":
            return self._ddp(line, body)
        if name in _TRANSPARENT:
            self._cell.note(f"`%%{name}` is left out; the code under it runs.")
            return f"{commented(head)}\n{self.cell(body)}"
        if name in _SHELLS and not line.strip():
            self._cell.note(f"`%%{name}` becomes a shell command.")
            return f"{RUNTIME}.shell({_literal(self._without_installs(body))})"
        if name in ("writefile", "file") and (words := self._words(line)):
            paths = [word for word in words if word not in ("-a", "--append")]
            if len(paths) == 1:
                text, mode = _literal(body.removesuffix("\n") + "\n"), "w" if paths == words else "a"
                return (
                    f"with open({self._path(paths[0])}, {mode!r}, encoding='utf-8') as _file:\n    _file.write({text})"
                )
        self._cell.note(f"`%%{name}` cannot be translated, so the whole cell is left out.")
        return commented(source)

    def _ddp(self, line: str, body: str) -> str:
        if self._code.options is not None:
            raise self._cell.error("it has a second %%ddp line. Remove one.")
        line = _COMPUTED_OPTION.sub("", line)
        if re.search(r"[{$]", line.partition("#")[0]):
            raise self._cell.error(f"`%%ddp {line.strip()}` takes a value from a variable. Write the value itself.")
        try:
            options = parse_cell_line(line)
        except NbddpError as error:
            raise self._cell.error(str(error)) from None
        if options.compare:
            self._cell.note("`%%ddp --compare` keeps no results, so the cell is left out.")
            return commented(f"%%ddp {line}\n{body}")
        if options.background:
            self._cell.note("`--background` is left out: the cells after it run once it has ended.")
        if options.timeout:
            self._cell.note("`--timeout` is left out: the cell runs to its end.")
        self._code.options = options
        return self.cell(body)

    def _lines(self, source: str) -> str:
        if (match := _AUTOMAGIC.fullmatch(source.strip())) and self._is_automagic(match):
            source = f"%{match[0]}"
        try:
            source = TransformerManager().transform_cell(source)
        except (SyntaxError, RuntimeError) as error:
            raise self._cell.error(f"IPython cannot read it: {error}.") from None
        tree = _parse(self._cell, source)
        self._variables |= {
            node.arg if isinstance(node, ast.arg) else node.id
            for node in ast.walk(tree)
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        }
        changes: list[tuple[ast.stmt, str]] = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr | ast.Assign) and (magic := _as_magic(node.value)):
                target = "".join(f"{ast.unparse(name)} = " for name in getattr(node, "targets", []))
                changes.append((node, self._statement(*magic, target, nested=node not in tree.body)))
        return replace_spans(source, changes)

    def _without_installs(self, commands: str) -> str:
        for match in _INSTALLS.finditer(commands):
            self._cell.note(f"`{match[0].removeprefix(match[1]).strip()}` is left out: {_INSTALL_FIRST}")
        return _INSTALLS.sub(r"\1 true ", commands)

    def _is_automagic(self, match: re.Match[str]) -> bool:
        """IPython takes a cell such as `cd data` for a magic, unless there is a variable of that name."""
        return match[1] not in self._variables and not re.match(r"\w+\s*[=,(\[:]|\w+\.", match[0])

    def _statement(self, name: str, line: str, target: str, nested: bool) -> str:
        typed = f"{target}{name if name == '!' else f'%{name} '}{line}".strip()
        if name.startswith("%"):
            raise self._cell.error(f"`%{name}` must be the first line of its cell.")
        if name == "!":
            line = self._without_installs(line)
        if name in _INSTALLERS:
            self._cell.note(f"`{typed}` is left out: {_INSTALL_FIRST}")
        elif name == "!" and not target and not re.sub(r"true|[\s;&|]", "", line):
            pass
        elif (python := self._python(name, line.strip(), target, typed)) is not None:
            return python
        elif name == "ddp" or (name in ("load_ext", "reload_ext") and line.split()[:1] == ["nbddp"]):
            if name == "ddp" and line.split()[:1] == ["cancel"]:
                self._cell.note(f"`{typed}` is left out: the run goes on to its end, so it must have one.")
            elif name == "ddp" and "-" in line:
                self._cell.note(f"`{typed}` is left out: the launcher decides on ranks and devices.")
        elif target:
            self._cell.note(f"`{typed}` cannot be translated. The script stops there until you rewrite the line.")
            return f"raise NotImplementedError({f'Rewrite in Python: {typed}'!r})"
        else:
            self._cell.note(f"`{typed}` cannot be translated, and is left out.")
        return f"pass  {commented(typed)}" if nested else commented(typed)

    def _python(self, name: str, line: str, target: str, typed: str) -> str | None:
        if name in ("!", "sx", "system", *_SHELL_ALIASES):
            command = f"{name} {line}".strip() if name in _SHELL_ALIASES else line
            self._cell.note(f"`{typed}` becomes a shell command.")
            return f"{target}{RUNTIME}.shell({self._expanded(command)}{', capture=True' if target else ''})"
        if name == "run" and not target and re.match(r"(-i +)?(-m +\S|(?!-)(?!\S*\.ipy(nb)?\b)\S)", line):
            self._cell.note(f"`{typed}` needs that file when the script runs.")
            return f"{RUNTIME}.run({self._expanded(line)}, globals())"
        if name in ("time", "prun") and line and not line.startswith("-"):
            self._cell.note(f"`%{name}` is left out; the code after it runs.")
            return target + self._lines(line).strip()
        words = [word for word in self._words(line) if word != "-q"]
        if target or not words or words[0].startswith("-"):
            return None
        if name == "cd":
            self._code.modules.add("os")
            return f"os.chdir({self._path(' '.join(words))})"
        if name in ("env", "set_env") and (match := re.fullmatch(r"(\w+)(?:\s*=\s*|\s+)(.*)", line)):
            self._code.modules.add("os")
            return f"os.environ[{match[1]!r}] = {self._expanded(match[2])}"
        return None

    def _words(self, line: str) -> list[str]:
        try:
            return shlex.split(line)
        except ValueError:
            return []

    def _path(self, text: str) -> str:
        if not text.startswith("~"):
            return self._expanded(text)
        self._code.modules.add("os")
        return f"os.path.expanduser({self._expanded(text)})"

    def _expanded(self, text: str) -> str:
        """An expression for `text` with `$name` and `{expression}` filled in. Like IPython, it fills all or none."""
        parts: list[ast.expr] = []
        try:
            for literal, expression, spec, conversion in DollarFormatter().parse(text):
                parts.append(ast.Constant(literal))
                if expression is None:
                    continue
                value = ast.parse(expression.strip(), mode="eval").body
                names = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
                if not names <= {*self._variables, *_ALWAYS_BOUND}:
                    return repr(text)
                format_spec = ast.JoinedStr([ast.Constant(spec)]) if spec else None
                parts.append(ast.FormattedValue(value, ord(conversion) if conversion else -1, format_spec))
            if all(isinstance(part, ast.Constant) for part in parts):
                return repr("".join(str(part.value) for part in parts if isinstance(part, ast.Constant)))
            return ast.unparse(ast.JoinedStr(parts))
        except (SyntaxError, ValueError):
            return repr(text)


def _as_magic(node: ast.expr) -> tuple[str, str] | None:
    """The name and the line of what IPython's transformer has made of a magic. A shell command's name is "!"."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    texts = [arg.value for arg in node.args if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
    if not texts or len(texts) != len(node.args) or ast.unparse(node.func.value) != "get_ipython()":
        return None
    if node.func.attr in ("system", "getoutput"):
        return "!", texts[0]
    return (texts[0], texts[1]) if node.func.attr == "run_line_magic" and len(texts) == 2 else None


def _literal(text: str) -> str:
    """A string literal that keeps its lines."""
    if '"""' in text or text.endswith('"') or not text.replace("\n", "").isprintable():
        return repr(text)
    return '"""\\\n' + text.replace("\\", "\\\\") + '"""'
