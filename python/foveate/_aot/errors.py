"""The two ways in which a build goes wrong."""


class ManifestError(Exception):
    """What was asked for can't be built. The message names the file, the place and the remedy."""


class BuildError(Exception):
    """A compiler or the file system failed, or is in the way."""
