// Makes a function an XLA custom call. Its parameters say what it takes: buffers are the operands,
// `ffi::Result`s the results, and numbers the attributes of the given names, each kind in order.
//
// All calls share one `ffi::Bind()`. A typed one for each takes longer to compile than the kernels.
#pragma once
#include <tuple>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

template <typename T>
T checked(ffi::ErrorOr<T> value) {
  if (!value.has_value()) throw value.error();
  return *value;
}

// The operands that no earlier parameter took.
struct Rest {
  ffi::RemainingArgs operands;
  size_t first;

  size_t size() const { return operands.size() - first; }

  template <typename T>
  [[gnu::noinline]] T get(size_t index) const {
    return checked(operands.get<T>(first + index));
  }
};

// Hands out a call's values. The type of `next`'s null pointer says which.
struct Values {
  Rest rest;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  const char* const* name;
  size_t result = 0;

  template <typename T>
  [[gnu::noinline]] T next(T*) {
    if constexpr (std::is_arithmetic_v<T>) {
      return checked(attributes.get<T>(*name++));
    } else {
      return Rest{rest.operands, rest.first++}.get<T>(0);
    }
  }
  template <typename T>
  [[gnu::noinline]] ffi::Result<T> next(ffi::Result<T>*) {
    return checked(results.get<T>(result++));
  }
  Rest next(Rest*) { return rest; }

  template <typename... Parameters>
  ffi::Error pass_to(ffi::Error (*function)(Parameters...)) {
    // Braces evaluate in order, which a call's arguments do not.
    return std::apply(function, std::tuple{next(static_cast<Parameters*>(nullptr))...});
  }
};

[[gnu::noinline]] inline ffi::Ffi* handler_for(ffi::Error (*call)(Values&),
                                               std::vector<const char*> names) {
  const auto handle = [=](ffi::RemainingArgs operands, ffi::RemainingRets results,
                          ffi::Dictionary attributes) {
    Values values{{operands, 0}, results, attributes, names.data()};
    try {
      return call(values);
    } catch (const ffi::Error& error) {
      return error;
    }
  };
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(handle).release();
}

#define CUSTOM_CALL(symbol, function, ...)                                                   \
  extern "C" XLA_FFI_Error* symbol(XLA_FFI_CallFrame* frame) {                               \
    static const ffi::Ffi* handler =                                                         \
        handler_for([](Values& values) { return values.pass_to(function); }, {__VA_ARGS__}); \
    return handler->Call(frame);                                                             \
  }
