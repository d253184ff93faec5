"""Symbolic sizes. Two that compare equal are equal in every run; two that do not may still be."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import reduce
from math import gcd
from weakref import WeakValueDictionary

_INT64_LIMIT = 1 << 63
_HIGHEST_POWER = 64


@dataclass(eq=False)
class Symbol:
    """An integer that is known only at run time."""

    varies: bool = False
    """Whether it may depend on the length of the followed axis, or on what lies along it."""
    is_count: bool = True
    """Whether it is never negative."""
    terms: tuple["Size", ...] = ()
    """What it is the sum of, if it is one."""
    caps: "Size | None" = None
    """If it is the lesser of a size and a positive number, that size."""
    covers: frozenset["Size"] = frozenset()
    """If it comes from broadcasting, the sizes that were broadcast."""


@dataclass(frozen=True)
class Product:
    factor: int
    powers: frozenset[tuple[Symbol, int]]


Size = int | Product
Shape = tuple[Size, ...]

_symbols = WeakValueDictionary[Hashable, Symbol]()


def named(key: Hashable, symbol: Symbol) -> Size:
    """The symbol as a size. Equal keys give equal sizes."""
    return Product(1, frozenset({(_symbols.setdefault(key, symbol), 1)}))


def fresh(varies: bool = False) -> Size:
    return named(object(), Symbol(varies))


LENGTH = fresh(varies=True)
"""The length of the followed axis."""


def opaque(function: Hashable, *operands: Size, is_count: bool = True) -> Size:
    """The result of a function that the algebra does not look into."""
    return named((function, operands), Symbol(any(map(varies, operands)), is_count))


def varies(size: Size) -> bool:
    return isinstance(size, Product) and any(symbol.varies for symbol, _ in size.powers)


def is_count(size: Size) -> bool:
    factor, powers = _parts(size)
    return factor >= 0 and all(symbol.is_count for symbol in powers)


def multiply(a: Size, b: Size) -> Size:
    (first, first_powers), (second, second_powers) = _parts(a), _parts(b)
    powers = first_powers + second_powers
    if abs(first * second) >= _INT64_LIMIT or powers.total() > _HIGHEST_POWER:
        return opaque("overflow", a, b, is_count=False)
    return _whole(first * second, powers)


def product(sizes: Iterable[Size]) -> Size:
    one: Size = 1
    return reduce(multiply, sizes, one)


def add(a: Size, b: Size) -> Size:
    factors = Counter[frozenset[tuple[Symbol, int]]]()
    for term in (*_terms(a), *_terms(b)):
        factor, powers = _parts(term)
        factors[frozenset(powers.items())] += factor
    terms = tuple(
        Product(factor, powers) if powers else factor for powers, factor in factors.items() if factor
    )
    if any(abs(factor) >= _INT64_LIMIT for factor in factors.values()) or len(terms) > _HIGHEST_POWER:
        return opaque("overflowing sum", a, b, is_count=False)
    if len(terms) < 2:
        return terms[0] if terms else 0
    return named(frozenset(terms), Symbol(any(map(varies, terms)), all(map(is_count, terms)), terms))


def subtract(a: Size, b: Size) -> Size:
    return add(a, multiply(-1, b))


def divide_exactly(a: Size, b: Size) -> Size | None:
    """None unless ``b`` is plainly a factor of ``a``."""
    top, bottom = _cancel(a, b)
    return multiply(top, bottom) if bottom in (1, -1) else None


def divide(a: Size, b: Size) -> Size:
    """Rounds towards zero, as ONNX does."""
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    exact = divide_exactly(a, b)
    return opaque("divide", *_cancel(a, b), is_count=is_count(a) and is_count(b)) if exact is None else exact


def at_most(size: Size, limit: int) -> Size:
    """The lesser of a count and a positive number."""
    if isinstance(size, int):
        return min(size, limit)
    return named(("at most", size, limit), Symbol(varies(size), caps=size))


def broadcast(a: Size, b: Size) -> Size:
    """The size to which two broadcast, in any run where they do."""
    for first, second in ((a, b), (b, a)):
        if second in (1, first) or ((symbol := _lone_symbol(second)) and symbol.caps == first):
            return first
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    covers = _covered(a) | _covered(b)
    return named(("broadcast", covers), Symbol(varies(a) or varies(b), covers=covers))


def _covered(size: Size) -> frozenset[Size]:
    symbol = _lone_symbol(size)
    return symbol.covers if symbol and symbol.covers else frozenset({size})


def _parts(size: Size) -> tuple[int, Counter[Symbol]]:
    return (size, Counter()) if isinstance(size, int) else (size.factor, Counter(dict(size.powers)))


def _whole(factor: int, powers: Counter[Symbol]) -> Size:
    return Product(factor, frozenset(powers.items())) if factor and powers else factor


def _lone_symbol(size: Size, any_factor: bool = False) -> Symbol | None:
    factor, powers = _parts(size)
    return next(iter(powers)) if powers.total() == 1 and (any_factor or factor == 1) else None


def _terms(size: Size) -> Iterable[Size]:
    symbol = _lone_symbol(size, any_factor=True)
    return (multiply(_parts(size)[0], term) for term in symbol.terms) if symbol and symbol.terms else (size,)


def _cancel(a: Size, b: Size) -> tuple[Size, Size]:
    (top, top_powers), (bottom, bottom_powers) = _parts(a), _parts(b)
    common = gcd(top, bottom) or 1
    return (
        _whole(top // common, top_powers - bottom_powers),
        _whole(bottom // common, bottom_powers - top_powers),
    )
