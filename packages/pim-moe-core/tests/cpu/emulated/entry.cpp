// The extension's own functions on the emulated path, for ctypes. This stands in for nanobind: a call's arguments
// arrive as one list of integers, with each tuple flattened and each string or list preceded by its length.
#include <bit>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace nanobind {

struct gil_scoped_release {};
struct gil_scoped_acquire {};
struct python_error {};
template <class>
struct init {};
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

struct module_ {
  std::map<std::string, std::function<void(Reader)>> functions;

  template <class Result, class... Args>
  void def(const char* name, Result (*function)(Args...), auto...) {
    functions[name] = [function](Reader reader) {
      std::tuple<std::decay_t<Args>...> arguments;
      reader.read(arguments);
      std::apply(function, arguments);
    };
  }

  int& attr(const char*) { return ignored; }
  int ignored;
};

// There is one object at a time, and its methods are called as functions.
template <class T>
struct class_ {
  static inline std::optional<T> object;
  module_& module;
  const char* name;

  class_(module_& module, const char* name) : module(module), name(name) {}

  class_& def(init<std::string>) {
    module.def(name, +[](const std::string& path) { object.emplace(path); });
    return *this;
  }

  template <class Result, class... Args>
  class_& def(const char* method, Result (T::*function)(Args...) const) {
    return add(method, std::function<void(T&, Args...)>(function));
  }

  class_& def(const char* method, auto lambda) { return add(method, std::function(lambda)); }

  template <class... Args>
  class_& add(const char* method, std::function<void(T&, Args...)> function) {
    module.functions[name + std::string(".") + method] = [function](Reader reader) {
      std::tuple<std::decay_t<Args>...> arguments;
      reader.read(arguments);
      std::apply(std::bind_front(function, std::ref(*object)), arguments);
    };
    return *this;
  }
};

}  // namespace nanobind

int PyErr_CheckSignals() { return 0; }

#define NB_MODULE(name, module) void define(nanobind::module_& module)
#include "bindings.cpp"
#include "step/bindings.cpp"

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
  nanobind::module_ module;
  define(module);
  module.functions.at(name)({arguments});
}
