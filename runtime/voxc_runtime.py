"""Python prefers the package of this name, so this is imported only when that has gone."""

raise ImportError(
    "the files of voxc_runtime are gone: voxc installs them too, and removing it took them away; "
    "run `pip install --force-reinstall --no-deps ./runtime` in voxc's source folder",
    name=__name__,
)
