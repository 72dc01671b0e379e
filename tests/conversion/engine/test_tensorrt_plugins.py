"""Each kind of plugin library, compiled here, against TensorRT-RTX's real registry. No plugin is run."""

import ctypes
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
import tensorrt_rtx as trt
import tensorrt_rtx_libs

from pipeline.core.errors import FleetError
from pipeline.runtime.runners.tensorrt.library import load_plugins
from tests.support.system import require

# The wheels have no headers, so the library lays out a creator's virtual functions itself.
SOURCE = """
#ifdef REGISTER
void *getPluginRegistry(void);
__attribute__((constructor)) static void on_load(void) {
    if (getPluginRegistry()) ((void (*)(void))REGISTER)();
}
#endif
#ifdef LISTS
typedef struct { const char *kind; int major, minor; } Info;
static long nothing(void) { return 0; }
static Info info(void) { return (Info){"PLUGIN CREATOR_V3ONE", 1, 0}; }
static const char *name(void) { return NAME; }
static const char *version(void) { return "1"; }
static const char *space(void) { return ""; }
static void *table[] = {0, 0, nothing, info, nothing, nothing, nothing, nothing, name, version, space};
static void *creator = table + 2, *creators[] = {&creator};
void setLoggerFinder(void *finder) {}
void *getCreators(int *count) { *count = 1; return creators; }
#endif
const char *build = BUILD;
"""
TENSORRT = Path(tensorrt_rtx_libs.__file__).with_name("libtensorrt_rtx.so.1")
KINDS = [{"registers": True}, {"lists": True}, {"registers": True, "lists": True}]


class Creator(trt.IPluginCreatorV3One):
    def __init__(self, name):
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = name, "1", ""
        self.field_names = trt.PluginFieldCollection([])


@pytest.fixture
def library(tmp_path):
    require(shutil.which("cc"), "a C compiler is needed (apt install gcc)")
    registry, registered = trt.get_plugin_registry(), []

    def library(name, registers=False, lists=False):
        def register():
            if registry.register_creator(creator := Creator(name), ""):
                registered.append(creator)

        folder, callback = tmp_path / uuid.uuid4().hex, ctypes.CFUNCTYPE(None)(register)
        folder.mkdir()
        callbacks.append(callback)
        flags = [f'-DNAME="{name}"', f'-DBUILD="{folder.name}"', *["-DLISTS"] * lists]
        flags += [f"-DREGISTER={ctypes.cast(callback, ctypes.c_void_p).value}UL"] * registers
        command = [
            "cc",
            "-shared",
            "-fPIC",
            *flags,
            "-xc",
            "-",
            "-xnone",
            TENSORRT,
            "-o",
            folder / "libmine.so",
        ]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        return folder

    callbacks = []
    yield library
    for creator in registered:
        registry.deregister_creator(creator)


@pytest.mark.parametrize("kind", KINDS, ids=" and ".join)
def test_a_library_is_registered_for_the_build_and_again_from_its_release(library, tmp_path, kind):
    name = uuid.uuid4().hex
    folder = library(name, **kind)
    for place in (folder, shutil.copytree(folder, tmp_path / "release")):
        load_plugins(trt, place)
        assert trt.get_plugin_registry().get_creator(name, "1", "")


@pytest.mark.parametrize("kind", KINDS, ids=" and ".join)
def test_another_build_of_a_loaded_plugin_is_not_passed_over(library, kind):
    name = uuid.uuid4().hex
    load_plugins(trt, library(name, **kind))
    other = library(name, **kind)
    for _ in range(2):
        with pytest.raises(FleetError, match=r"libmine\.so.*process of its own"):
            load_plugins(trt, other)


def test_a_library_of_helpers_need_register_nothing(library):
    before = len(trt.get_plugin_registry().all_creators)
    load_plugins(trt, library("none"))
    assert len(trt.get_plugin_registry().all_creators) == before
