"""Whether MLX exists for this Mac and this Python. The build runs this file alone, so it imports nothing of ours."""

import platform

OLDEST_MACOS = 14


def platform_problem() -> str | None:
    """The cause and the fix, if MLX cannot run here."""
    if platform.system() != "Darwin":
        return None
    if platform.machine() == "x86_64":
        return (
            "This is an Intel (x86_64) Python, and MLX needs one for Apple silicon (arm64). On an M1 or later it is "
            "running under Rosetta: install a Python from python.org, and make a new environment with it in a terminal "
            "that does not use Rosetta. A Mac with an Intel processor cannot run MLX."
        )
    version = platform.mac_ver()[0]
    major = version.partition(".")[0]
    # A program that was built for macOS 10 is told 10.16, whatever the version is.
    if major.isdecimal() and int(major) < OLDEST_MACOS and version != "10.16":
        return (
            f"This Mac has macOS {version}, and MLX needs macOS {OLDEST_MACOS} or newer. Update it in System Settings."
        )
    return None
