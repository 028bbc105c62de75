// Compiles each of ggml's shaders when it is first used. `build` patches in the calls.
#pragma once

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

// For the generator: saves the glslc command, and writes the shader's path in place of its code.
inline int record_command(const std::vector<std::string> &command, const std::string &path) {
  std::ofstream recorded(path + ".command");
  for (const auto &word : command) {
    recorded << (word == path ? path + ".code" : word) << '\0';
  }
  // The driver compiles rolled loops ten times faster, and runs them seven times slower. So only
  // the products that do most of a model's work stay unrolled.
  for (const char *name : {"flash_attn", "mul_mat_vec", "matmul_id", "matmul_f32", "rms_norm"}) {
    if (path.find(std::string("/shaders/") + name) != std::string::npos) {
      recorded << "-Dunroll=dont_unroll" << '\0';
    }
  }
  std::ofstream(path) << path;
  return 0;
}

// For the back end: replaces that path with the code, which lives as long as the result.
inline std::vector<char> compile_shader(const void *&data, size_t &size) {
  const std::string path(static_cast<const char *>(data), size);
  const std::string command = "exec 9<'" + path + "' && flock 9 && [ -s '" + path +
                              ".code' ] || xargs -0 env <'" + path + ".command'";
  if (std::system(command.c_str())) {
    throw std::runtime_error("cannot compile " + path);
  }
  std::ifstream file(path + ".code", std::ios::binary);
  std::vector<char> code(std::istreambuf_iterator<char>(file), {});
  data = code.data();
  size = code.size();
  return code;
}
