"""The real cause of a failed install, read from what pip, uv, conda or an image's build printed."""

import operator
import re

_DISK = re.compile(r"No space left on device|Disk quota exceeded|not enough space", re.IGNORECASE)
_COMPILER = re.compile(
    r"command '[^']+' failed: No such file|Unknown compiler|linker `\w+` not found|Rust compiler|Cargo, the Rust"
    r"|Python\.h: No such file|Microsoft Visual C\+\+ 14|invalid active developer path"
)
_CERTIFICATE = re.compile(r"CERTIFICATE_VERIFY_FAILED|invalid peer certificate|certificate signed by unknown")
_NETWORK = re.compile(
    r"connection broken by|NewConnectionError|ProxyError|Read timed out|IncompleteRead|incomplete-download"
    r"|Failed to fetch|Could not resolve|failure in name resolution|no such host|Network is unreachable"
    r"|CondaHTTPError|HTTP error [45]\d\d"
)
_MISSING = re.compile(
    r"No matching distribution found for (\S+)|there is no version of (\S+)"
    r"|(\S+) (?:has no (?:usable )?wheels|was not found in the|can't be installed because it doesn't have a source)"
)
_BUILD_FAILED = re.compile(r"Failed (?:building wheel for|to build) |metadata-generation-failed")
_UNSOLVABLE = re.compile(r"ResolutionImpossible|No solution found")
_DEMAND = re.compile(r"(?:The user requested (?:\(constraint\) )?|\S+ \S+ depends on )([\w.-]+)(?:\[.*?\])?([^;\n]*)")
_COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt}


def _admits(specifier: str, version: str) -> bool:
    """Compares release numbers only. `packaging` may be one of the packages that failed to install."""

    def numbers(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text.partition("+")[0])]

    for sign, bound in re.findall(r"([=!<>~]=|[<>])=?\s*([\w.*+]+)", specifier):
        wanted = numbers(bound)
        found = numbers(version) + [0] * len(wanted)
        if sign == "~=" and found[: len(wanted) - 1] != wanted[:-1]:
            return False
        length = len(wanted) if bound.endswith("*") else len(found)
        if not _COMPARISONS.get(sign, operator.ge)(found[:length], (wanted + [0] * length)[:length]):
            return False
    return True


def _unavailable_pin(output: str) -> str | None:
    """A pin that pip reports as a conflict, though all who ask for the package admit it: it has no wheel here."""
    pin = re.search(r"The user requested \(constraint\) ([\w.-]+)==(\S+)", output)
    demands = [specifier for _, specifier in _DEMAND.findall(output.rpartition("The conflict is caused by")[2])]
    if pin and all(_admits(specifier, pin[2]) for specifier in demands):
        return f"{pin[1]}=={pin[2]}"
    return None


def explain(output: str) -> str | None:
    """The cause and its fix, or None if the output shows none that we know."""
    if _DISK.search(output):
        return "The disk is full. Free some space, or point TMPDIR at a larger disk for the downloads."
    if _COMPILER.search(output):
        return (
            "A package has no wheel for this system, and the compiler to build it is missing. Install the compiler "
            "that is named above (for C, `apt install build-essential python3-dev` or `xcode-select --install`)."
        )
    named = _MISSING.findall(output)
    missing = _unavailable_pin(output) or ("".join(named[-1]).strip("`,") if named else None)
    if _UNSOLVABLE.search(output) and not missing:
        return (
            "The versions that are named above conflict. "
            "Change or remove the pin that is yours, in `packages` or in pip's `constraint` setting."
        )
    # An index that can't be reached also seems to lack every package, so the network is asked about first.
    if _CERTIFICATE.search(output):
        return "The server's certificate is not trusted. Name your network's in PIP_CERT and SSL_CERT_FILE."
    if _NETWORK.search(output):
        return "A download failed. Check the network, the proxy and the installer's index settings."
    if missing:
        return (
            f"The index has no wheel of {missing} for this system and Python. "
            "Check the name, or use one of the systems and Pythons that the README lists."
        )
    if _BUILD_FAILED.search(output):
        return "A package could not be built from its source, for the reason above."
    return None
