"""Which names a library may take."""

import re

_LONGEST = 64
# Of C and C++, with the lower-case macros that GCC defines.
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t char32_t
    char8_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int linux long mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    restrict return short signed sizeof static static_assert static_cast std struct switch template
    this thread_local throw true try typedef typeid typename typeof union unix unsigned using
    virtual void volatile wchar_t while xor xor_eq
"""
# The loader would take libNAME.so for one of these.
_SYSTEM_LIBRARIES = "c cuda cudart dl gcc_s gomp m nvrtc omp pthread rt"


def flaw_in(name: object) -> str | None:
    """Why `name` can't be a namespace, as words that follow it."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        return "isn't a C identifier; use letters, digits and _, and don't start with a digit"
    if len(name) > _LONGEST:
        return f"has {len(name)} characters; use at most {_LONGEST}"
    if name in _KEYWORDS.split() or re.match(r"_[A-Z_]|_$", name):
        return "is reserved in C or C++; choose another C identifier"
    if name in _SYSTEM_LIBRARIES.split():
        return f"would hide the system's lib{name}.so; choose another C identifier"
    if name.startswith("foveate_"):
        return "could collide with Foveate's own functions; don't start it with foveate_"
    return None
