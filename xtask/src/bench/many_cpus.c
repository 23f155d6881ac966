// Preloaded into the agent, so that every way of asking finds 192 CPUs.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

enum { CPUS = 192 };

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) {
  CPU_ZERO_S(size, set);
  for (int cpu = 0; cpu < CPUS; cpu++) CPU_SET_S(cpu, size, set);
  return 0;
}

long sysconf(int name) {
  if (name == _SC_NPROCESSORS_ONLN || name == _SC_NPROCESSORS_CONF) return CPUS;
  return ((long (*)(int))dlsym(RTLD_NEXT, "sysconf"))(name);
}
