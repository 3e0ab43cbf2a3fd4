// The built provider, made to declare an API one version older than the loaded libfabric's.
#include <dlfcn.h>
#include <rdma/providers/fi_prov.h>

struct fi_provider* fi_prov_ini(void) {
  void* plugin = dlopen(PINION_BUILD_DIR "/.libs/libpinion-fi.so", RTLD_NOW);
  struct fi_provider* (*start)(void) = dlsym(plugin, "fi_prov_ini");
  struct fi_provider* provider = start();
  provider->fi_version = fi_version() - 1;
  return provider;
}
