"""Numba's compiler, set up to emit one object file for a kernel and all that it calls."""

from types import FunctionType, SimpleNamespace
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import njit, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from sim.jit.linker import UNPICKLE_SYMBOL, MachineCode
from sim.jit.state_type import get_argument_type

# A wrapper unpickles the classes of its results. Numba's function for that imports all of Numba.
_UNPICKLE_IR = f"""
@{UNPICKLE_SYMBOL} = external global i8
@format = private constant [3 x i8] c"y#\\00"
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
define ptr @numba_unpickle(ptr %data, i32 %size, ptr %hash) {{
  %length = sext i32 %size to i64
  %value = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
    ptr @{UNPICKLE_SYMBOL}, ptr @format, ptr %data, i64 %length)
  ret ptr %value
}}
"""


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Optimizing each function and generating its machine code separately, and again in each
    caller, would double the compile time."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, module: Any) -> None:
        """Run only the passes that shrink the code before it is inlined."""
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_refprune_pass()
        passes.run(module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def emit_object_file(self) -> bytes:
        self.add_linking_library(rtsys.library)
        self.add_llvm_module(llvm.parse_assembly(_UNPICKLE_IR))
        self.finalize()
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)
        return bytes(self._codegen._tm.emit_object(self._final_module))


class _LinkOnlyCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _LinkOnlyLibrary(target.codegen(), "kernel"), *rest)


def _create_dispatcher(function: FunctionType, **options: bool) -> Any:
    return njit(
        error_model="numpy", pipeline_class=_LinkOnlyCompiler, no_cfunc_wrapper=True, **options
    )(function)


def compile_kernel(function: FunctionType, arguments: tuple[Any, ...]) -> MachineCode:
    dispatcher, signature = (
        _create_dispatcher(function, nogil=True),
        (*map(get_argument_type, arguments),),
    )
    with global_compiler_lock:
        dispatcher.compile(signature)
        result = dispatcher.overloads[signature]
        object_file = result.library.emit_object_file()
    symbols = result.fndesc.llvm_cpython_wrapper_name, result.fndesc.env_name
    return MachineCode(object_file, *symbols, result.environment.consts)


def create_callee_type(function: FunctionType, can_allocate: bool) -> Any:
    dispatcher = _create_dispatcher(
        function, no_cpython_wrapper=True, forceinline=not can_allocate, _nrt=can_allocate
    )
    # Otherwise Numba would recompile it for each integer width and each literal argument.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kwargs: resolve(
        [*map(_normalize_type, args)], kwargs
    )
    callee_type = types.Dispatcher(dispatcher)
    callee_type.owner = dispatcher  # The type's own reference is weak.
    return callee_type


@intrinsic  # type: ignore[untyped-decorator]
def _call_address(typing_context: Any, address_type: Any, tuple_type: Any) -> Any:
    def generate_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = [
            context.cast(builder, builder.extract_value(arguments[1], index), t, _normalize_type(t))
            for index, t in enumerate(tuple_type)
        ]
        function_type = ir.FunctionType(ir.DoubleType(), [value.type for value in values])
        return builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), values)

    return types.float64(types.int64, tuple_type), generate_call


def get_address_call_type() -> Any:
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(_call_address)


def _normalize_type(numba_type: Any) -> Any:
    is_signed_integer = isinstance(numba_type, types.Integer) and numba_type.signed
    return types.int64 if is_signed_integer else numba_type
