"""A named tuple that holds modules, as a Numba type whose value is one pointer.

Numba passes a tuple as its scalar fields, which for the fleet's state are over a hundred in each
call. Generating and optimizing that code would be half of the compile time.
"""

from types import ModuleType
from typing import Any

from numba import typeof, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)


class _StateType(types.Type):  # type: ignore[misc]
    def __init__(self, tuple_type: Any) -> None:
        self.tuple_type = tuple_type
        super().__init__(tuple_type.instance_class.__name__)

    @property
    def key(self) -> Any:
        return self.tuple_type


def get_argument_type(value: Any) -> Any:
    if isinstance(value, ModuleType):
        return types.Module(value)
    if hasattr(value, "_fields") and any(isinstance(field, ModuleType) for field in value):
        return _StateType(types.NamedTuple([*map(get_argument_type, value)], type(value)))
    return typeof(value)


register_model(_StateType)(models.OpaqueModel)


@infer_getattr
class _StateAttributes(AttributeTemplate):  # type: ignore[misc]
    key = _StateType

    def generic_resolve(self, state_type: _StateType, name: str) -> Any:
        return dict(zip(state_type.tuple_type.fields, state_type.tuple_type, strict=True)).get(name)


@lower_getattr_generic(_StateType)  # type: ignore[untyped-decorator]
def _load_field(context: Any, builder: Any, state_type: _StateType, state: Any, name: str) -> Any:
    tuple_type = state_type.tuple_type
    index, value_type = tuple_type.fields.index(name), context.get_value_type(tuple_type)
    fields = builder.bitcast(state, value_type.as_pointer())
    value = builder.load(cgutils.gep_inbounds(builder, fields, 0, index))
    # Otherwise LLVM would load it again after each store to an array.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    if context.enable_nrt:
        context.nrt.incref(builder, tuple_type[index], value)
    return value


@unbox(_StateType)  # type: ignore[untyped-decorator]
def _unbox_state(state_type: _StateType, value: Any, wrapper: Any) -> Any:
    """Keep the tuple on the stack of the CPython wrapper, which outlives the kernel's call."""
    builder, fields = wrapper.builder, wrapper.unbox(state_type.tuple_type, value)
    pointer = cgutils.alloca_once_value(builder, fields.value)

    def release_fields() -> None:
        wrapper.context.nrt.decref(builder, state_type.tuple_type, builder.load(pointer))
        if fields.cleanup:
            fields.cleanup()

    return NativeValue(builder.bitcast(pointer, cgutils.voidptr_t), fields.is_error, release_fields)


@unbox(types.Module)  # type: ignore[untyped-decorator]
def _unbox_module(module_type: Any, value: Any, wrapper: Any) -> Any:
    return NativeValue(wrapper.context.get_dummy_value())  # Only its type is used.
