// The extension's own functions on the emulated path, for ctypes. This stands in for nanobind: a call's arguments
// arrive as one list of integers, with each tuple flattened and each string or list preceded by its length.
#include <bit>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

namespace nanobind {

struct gil_scoped_release {};
struct capsule {
  capsule(const void*, void (*)(void*)) {}
};
template <class>
struct call_guard {};

struct Reader {
  const int64_t* at;

  template <class T>
  void read(T& value) {
    if constexpr (std::is_integral_v<T>) {
      value = *at++;
    } else if constexpr (std::is_floating_point_v<T>) {
      value = std::bit_cast<double>(*at++);
    } else if constexpr (requires { value.resize(0); }) {
      value.resize(*at++);
      for (auto& item : value) read(item);
    } else {
      std::apply([&](auto&... items) { (read(items), ...); }, value);
    }
  }
};

struct Module {
  std::map<std::string, std::function<void(Reader)>> functions;

  template <class Result, class... Args>
  void def(const char* name, Result (*function)(Args...), auto...) {
    functions[name] = [function](Reader reader) {
      std::tuple<std::decay_t<Args>...> arguments;
      reader.read(arguments);
      std::apply(function, arguments);
    };
  }
};

}  // namespace nanobind

#define NB_MODULE(name, module) void define(nanobind::Module& module)
#include "bindings.cpp"

namespace pim {

const Kernels& emulated_path(DType);
Format emulated_formats(const char* name, DType, int64_t depth, int64_t detail);

std::vector<std::string> path_names() { return {}; }
void* xla_handler() { return nullptr; }

DType parse(std::string_view dtype) {
  return dtype == "float32" ? DType::kFloat32 : dtype == "float16" ? DType::kFloat16 : DType::kBFloat16;
}

const Kernels& kernels_for(std::string_view, std::string_view dtype) { return emulated_path(parse(dtype)); }

Format format_for(std::string_view, std::string_view dtype, const std::string& format, int64_t depth, int64_t detail) {
  return emulated_formats(format.c_str(), parse(dtype), depth, detail);
}

}  // namespace pim

extern "C" void call(const char* name, const int64_t* arguments) {
  nanobind::Module module;
  define(module);
  module.functions.at(name)({arguments});
}
