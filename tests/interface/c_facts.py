"""What a compiled program relies on: types from the header, numbers from the compiler."""

import copy
import re
import subprocess
import tempfile
from pathlib import Path

from pycparser import c_ast, c_generator, c_parser

STANDARD_TYPES = "bool", "size_t", "uint32_t", "uint64_t", "int64_t"


def output_of(*command, text=None):
    return subprocess.run(command, input=text, text=True, stdout=subprocess.PIPE, check=True).stdout


def type_of(node):
    """Without the names of parameters, which may change."""

    def forget_names(node):
        if isinstance(node, c_ast.TypeDecl):
            node.declname = None
        for child in node:
            forget_names(child)
        return node

    bare = c_ast.Typename(None, [], None, forget_names(copy.deepcopy(node)))
    return c_generator.CGenerator().visit(bare)


def declarations(header):
    """Yields each fact's name, its type if it has one, and the expression of its number."""
    alone = re.sub(r"^#(include|pragma).*", "", header, flags=re.MULTILINE)
    text = "".join(f"typedef int {name};" for name in STANDARD_TYPES)
    text += output_of("cc", "-E", "-P", "-xc", "-", text=alone)
    for node in c_parser.CParser().parse(text).ext[len(STANDARD_TYPES) :]:
        body = node.type.type if isinstance(node.type, c_ast.TypeDecl) else node.type
        if isinstance(body, c_ast.FuncDecl):
            kind = "callback" if isinstance(node, c_ast.Typedef) else "function"
            yield f"C {kind} {node.name}", type_of(body), None
        elif isinstance(body, c_ast.Enum):
            for value in body.values.enumerators:
                yield f"C constant {value.name}", node.name or "int", value.name
        elif body.decls:
            yield f"C struct {node.name}", "bytes", f"sizeof({node.name})"
            for field in body.decls:
                offset = f"offsetof({node.name}, {field.name})"
                yield f"C field {node.name}.{field.name}", type_of(field.type), offset
        else:
            yield f"C handle {node.name}", "opaque", None
    for name, value in re.findall(r"^#define (DUCT_\w+)(.*)", header, re.MULTILINE):
        is_number = re.fullmatch(r" [-()\d]+", value)
        yield f"C macro {name}", "int" if is_number else "defined", name if is_number else None


def evaluate(header, expressions):
    prints = "".join(f'printf("%lld\\n", (long long){each});' for each in expressions)
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "numbers")
        source = f"{header}\n#include <stdio.h>\nint main(void) {{{prints}}}"
        output_of("cc", "-xc", "-", "-o", program, text=source)
        return dict(zip(expressions, map(int, output_of(program).split()), strict=True))


def of_header(header):
    found = list(declarations(header))
    numbers = evaluate(header, [expression for _, _, expression in found if expression])
    return {
        name: [kind, numbers[expression]] if expression else kind
        for name, kind, expression in found
    }


def of_library(path):
    listing = output_of("nm", "--dynamic", "--defined-only", path)
    return {
        f"C symbol {name}": version for name, version in re.findall(r" T (\w+)@@(\S+)", listing)
    }


def of_program(path):
    facts = {}
    commands = re.findall(r"^  ([a-z]+) +(.+?)  ", output_of(path, "--help"), re.MULTILINE)
    for command, operands in commands:
        facts[f"command {command}"] = operands
        flags = re.findall(r"^  (--\S+)( [A-Z]\b)?", output_of(path, command, "--help"), re.M)
        for flag, value in flags:
            facts[f"flag {command} {flag}"] = "takes a value" if value else "stands alone"
    return facts
