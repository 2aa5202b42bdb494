"""Unpacks a module into a folder, with a header that describes it, for programs in C and C++."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import Contents, check_apart, user_path, whole_file

from .headers import SIGNATURE, Variant, c_string, cmake_package, named_header, plain_header
from .link import support_source

_PLAIN_HEADER = "voxc_model.h"
_FILE_KEYS = ("library", "pool", "weights")
_AVERAGED = ("float32", "float64")
# C++'s keywords, and names whose header would hide one of the system's.
_RESERVED = re.compile(
    r"voxc(_.*)?|std.*|main|align(as|of)|and(_eq)?|asm|auto|bit(and|or)|bool|break|case|catch|char(\d+_t)?|class"
    r"|compl|concept|const(eval|expr|init|_cast)?|continue|co_(await|return|yield)|decltype|default|delete|do|double"
    r"|(dynamic|reinterpret|static)_cast|else|enum|explicit|export|extern|false|float|for|friend|goto|if|inline|int"
    r"|long|mutable|namespace|new|noexcept|not(_eq)?|nullptr|operator|x?or(_eq)?|private|protected|public|register"
    r"|requires|return|short|(un)?signed|sizeof|static(_assert)?|struct|switch|template|this|thread_local|throw|true"
    r"|try|type(def|id|name)|union|using|virtual|void|volatile|wchar_t|while|linux|unix"
    r"|alloca|assert|complex|w?ctype|dlfcn|endian|errno|features|fenv|inttypes|limits|locale|malloc|math|memory"
    r"|pthread|sched|setjmp|signal|strings?|threads|time|unistd|wchar|windows",
    re.IGNORECASE,
)


class Exported(NamedTuple):
    files: list[str]
    left_out: list[str]  # a sentence for each part of the module that a program does not get


def export_module(module_file: Path, folder: Path, name: str | None = None) -> Exported:
    """Loads no code, and replaces no file until all have been written."""
    if name is not None and (not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII) or _RESERVED.fullmatch(name)):
        raise ArgumentError(
            f"{name!r} cannot name a model in C and C++; give a letter and then letters, digits or _, such as organs, "
            "and no word or header of those languages"
        )
    contents = Contents.on_disk(module_file)
    if "task" in contents.manifest:
        raise VoxcError(f"{module_file} is a task, which the C interface does not run; compile and export each model")
    for member in contents.manifest["files"]:
        if not re.fullmatch(r"\w[\w.+-]*", member, re.ASCII):
            raise VoxcError(f"{module_file} holds {member!r}, which is not a plain file name; compile the model again")
        contents.check(member)
    members, texts = _plain_files(contents) if name is None else _named_files(contents, name)
    check_apart([folder / file for file in (*members, *texts)], [user_path(module_file)])
    _check_only_exported_files_are_replaced(folder, members, texts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VoxcError(f"cannot make the folder {folder}: {error.strerror}; export to another") from error
    with contextlib.ExitStack() as stack:
        for file in (*members, *texts):
            stream = stack.enter_context(whole_file(folder / file))
            stream.writelines([texts[file].encode()] if file in texts else contents.chunks(members[file]))
            stream.flush()

    left_out = []
    if contents.manifest.get("recipe"):
        left_out.append(
            "the recipe is not exported: a program gets the network alone, and must itself prepare the scan, slide "
            "the window and restore the labels, as `voxc inspect` shows them"
        )
    if name is not None and any(variant["device"] != "cpu" for variant in contents.manifest["variants"]):
        left_out.append("the GPU's code is not exported under a name; leave --name out for that")
    return Exported([*members, *texts], left_out)


def _plain_files(contents: Contents) -> tuple[dict[str, str], dict[str, str]]:
    """The member that each file copies, and the text of the others, with the model's header last."""
    if len(folds := contents.manifest.get("folds", [])) > 1:
        raise VoxcError(
            f"{contents.label} is the mean of {len(folds)} folds, and one library runs one; give --name, whose "
            f"header averages them, or compile each fold alone, as with --folds {folds[0]['name']}"
        )
    texts = {"voxc.h": support_source("voxc.h"), _PLAIN_HEADER: plain_header(contents.manifest)}
    return {member: member for member in contents.manifest["files"]}, texts


def _named_files(contents: Contents, name: str) -> tuple[dict[str, str], dict[str, str]]:
    members: dict[str, str] = {}

    def named(member: str) -> str:
        members[file := f"{name}-{member}"] = member
        return file

    def renamed(variant: Variant) -> Variant:
        files = {key: named(variant[key]) for key in _FILE_KEYS}
        return {**variant, **files, "bundled": list(map(named, variant["bundled"]))}

    count = len(contents.manifest.get("folds", []))
    manifests = [contents.of_fold(index).manifest for index in range(count)] or [contents.manifest]
    folds = [[renamed(variant) for variant in each["variants"] if variant["device"] == "cpu"] for each in manifests]
    if not folds[0]:
        raise VoxcError(
            f"{contents.label} is only for a GPU, and a named export runs on the processor; leave --name out, or "
            "compile it with a processor's --target too"
        )
    if count > 1 and (odd := [port for port in contents.manifest["outputs"] if port["dtype"] not in _AVERAGED]):
        raise VoxcError(f"C cannot average the {odd[0]['dtype']} outputs of {contents.label}; compile each fold alone")
    header = named_header(name, contents.manifest, folds)
    return members, {f"{name}Config.cmake": cmake_package(name, members), f"{name}.h": header}


def _check_only_exported_files_are_replaced(folder: Path, members: Mapping[str, str], texts: Mapping[str, str]) -> None:
    """An earlier export's header names its files."""
    earlier = {file: _text(folder / file) for file in texts}
    is_ours = {file: SIGNATURE in text.partition("\n")[0] or text == texts[file] for file, text in earlier.items()}
    *_, header = texts
    is_ours |= {file: is_ours[header] and c_string(file) in earlier[header] for file in members}
    is_ours["voxc.h"] = "voxc.h" not in texts or is_ours["voxc.h"] or is_ours[header]
    for file, is_replaceable in is_ours.items():
        if not is_replaceable and os.path.lexists(folder / file):
            raise VoxcError(f"{folder / file} is not from an earlier export, so it is kept; export to another folder")


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""
