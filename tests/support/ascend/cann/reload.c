// Has Huawei's libgraph.so load a graph, sort it and save it: reload IN OUT. Its C++ is called by mangled name.
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>

typedef struct { void* words[4]; } Returned;  // too large for registers, so it is returned as a shared_ptr is

// The logging that libgraph.so expects of libalog.so. Only errors are printed.
int log_level(int module, int level) __asm__("_Z13CheckLogLevelii");
int log_level(int module, int level) { return 0; }

void log_error(int module, const char* format, ...) __asm__("_Z14DlogErrorInneriPKcz");
void log_error(int module, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

#define SILENT(name, symbol) void name(void) __asm__(symbol); void name(void) {}
SILENT(log_warning, "_Z13DlogWarnInneriPKcz")
SILENT(log_info, "_Z13DlogInfoInneriPKcz")
SILENT(log_debug, "_Z14DlogDebugInneriPKcz")

int main(int count, char** arguments) {
    void* library = dlopen("libgraph.so", RTLD_LAZY);
    if (!library) return fputs(dlerror(), stderr), 10;
    void (*construct)(void*, const char*) = dlsym(library, "_ZN2ge5GraphC1EPKc");
    int (*load)(void*, const char*) = dlsym(library, "_ZN2ge5Graph12LoadFromFileEPKc");
    Returned (*compute_graph)(void*) = dlsym(library, "_ZN2ge10GraphUtils15GetComputeGraphERKNS_5GraphE");
    int (*sort)(void*) = dlsym(library, "_ZN2ge12ComputeGraph18TopologicalSortingEv");
    int (*save)(void*, const char*) = dlsym(library, "_ZNK2ge5Graph10SaveToFileEPKc");

    void* graph[16] = {0};
    construct(graph, "reloaded");
    if (load(graph, arguments[1])) return 1;
    if (sort(compute_graph(graph).words[0])) return 2;
    return save(graph, arguments[2]) ? 3 : 0;
}
