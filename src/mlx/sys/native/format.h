// MLX's C API calls std::format, with `{}` alone. GCC gained it in version 13.
#pragma once

#if __has_include(<format>)
#include <format>
#else
#include <sstream>
#include <string>
#include <string_view>

namespace std {
template <class... Values>
string format(string_view pattern, const Values&... values) {
  ostringstream text;
  auto fill = [&](const auto& value) {
    size_t hole = pattern.find("{}");
    text << pattern.substr(0, hole) << value;
    pattern.remove_prefix(hole + 2);
  };
  (fill(values), ...);
  text << pattern;
  return text.str();
}
} // namespace std
#endif
