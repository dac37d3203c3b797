"""StableHLO written by hand, for what JAX would not emit."""

PAIR = "tensor<2xf32>"


def module(body, parameters=f"%x: {PAIR}", results=PAIR, before=""):
    return f"{before}\nfunc.func @main({parameters}) -> ({results}) {{\n{body}\n}}"


def plus(number, location=""):
    return module(f"""
        %c = stablehlo.constant dense<{number}.0> : {PAIR}
        %y = stablehlo.add %x, %c : {PAIR} {location}
        return %y : {PAIR}""")


def custom_call(target, attributes="", operands=(PAIR,), results=(PAIR,), dialect="stablehlo"):
    parameters = ", ".join(f"%x{i}: {type}" for i, type in enumerate(operands))
    names = ", ".join(f"%x{i}" for i in range(len(operands)))
    attributes = ", ".join(filter(None, [f'call_target_name = "{target}"', attributes]))
    body = f"""
        %y:{len(results)} = "{dialect}.custom_call"({names}) {{{attributes}}}
            : ({", ".join(operands)}) -> ({", ".join(results)})
        return %y#0 : {results[0]}"""
    return module(body, parameters, results[0])


def nested_branches(depth, number=1):
    """XLA's time grows with the cube of the depth: to seconds at 150."""
    opening = "".join(f'%r{i} = "stablehlo.case"(%i) ({{' for i in range(depth))
    closing = "".join(
        f"}}, {{ stablehlo.return %c : {PAIR} }}) : (tensor<i32>) -> {PAIR}\n"
        f"{'stablehlo.' if i else ''}return %r{i} : {PAIR}\n"
        for i in reversed(range(depth))
    )
    constant = f"%c = stablehlo.constant dense<{number}.0> : {PAIR}"
    body = f"{constant}\n{opening} stablehlo.return %x : {PAIR} {closing}"
    return module(body, f"%x: {PAIR}, %i: tensor<i32>")


def nested_calls(depth, width=1, innermost="%y0 = stablehlo.sine %x : tensor<2xf32>"):
    """With a width of 2, inlining doubles the program at every level."""

    def calls(level):
        lines = [
            f"%y{i} = call @f{level}({f'%y{i + 1}' if i + 1 < width else '%x'})"
            f" : ({PAIR}) -> {PAIR}\n"
            for i in reversed(range(width))
        ]
        return "".join(lines)

    functions = "".join(
        f"func.func private @f{level}(%x: {PAIR}) -> {PAIR} {{\n"
        f"{calls(level - 1) if level else innermost}\nreturn %y0 : {PAIR} }}\n"
        for level in range(depth)
    )
    return module(f"{calls(depth - 1)} return %y0 : {PAIR}", before=functions)
