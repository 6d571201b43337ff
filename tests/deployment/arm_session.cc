// Serves one session of TVM's RPC on an inherited socket, with its files in the current folder.
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

namespace ffi = tvm::ffi;

int main(int, char** argv) {
  auto here = [](std::string name) { return "./" + name; };
  auto load = [=](std::string name) { return ffi::Module::LoadFromFile(here(name)); };
  ffi::Function::SetGlobal("tvm.rpc.server.workpath", ffi::Function::FromTyped(here), true);
  ffi::Function::SetGlobal("tvm.rpc.server.load_module", ffi::Function::FromTyped(load), true);
  ffi::Function::GetGlobalRequired("rpc.ServerLoop")(std::stoi(argv[1]));
}
