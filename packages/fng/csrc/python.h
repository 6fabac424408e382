// What the files of the bindings share. Arrays arrive as addresses, and the front ends have checked them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "errors.h"

namespace fng {

namespace nb = nanobind;

inline const nb::call_guard<nb::gil_scoped_release> kWithoutGil;

using ColumnsArgs = std::tuple<uintptr_t, uintptr_t, uintptr_t, int64_t>;

template <class T = std::byte>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

template <class Columns>
Columns unpack(const ColumnsArgs& args) {
  const auto& [rows, keys, weights, count] = args;
  return {at(rows), at<int64_t>(keys), at<float>(weights), count};
}

// A note may have been cut inside a character.
inline nb::object text_of(const Error& error) {
  return nb::steal(PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "replace"));
}

inline nb::object error_class(Fault fault) {
  constexpr const char* kNames[] = {"RankLost", "OutOfStep", "StepTimeout", "StepAborted", "SetupError", "FabricError"};
  return nb::module_::import_("fng._errors").attr(kNames[static_cast<int>(fault)]);
}

inline nb::object python_error_of(const Error& error) {
  const nb::object type = error_class(error.fault), text = text_of(error);
  return error.fault == Fault::kRankLost ? type(text, error.ranks, nb::arg("fatal") = !error.ends_only_span)
                                         : type(text);
}

void bind_engine(nb::module_& module);

}  // namespace fng
