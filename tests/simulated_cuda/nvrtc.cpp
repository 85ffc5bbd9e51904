// A stand-in for libnvrtc that builds a kernel for the host with g++. The "cubin" that it returns
// is the path of that build, which is kept between runs.
//
// If the real NVRTC is installed, each kernel must also compile with it, for sm_75 and sm_90. With
// `SIMULATED_CUDA_SOURCES=DIR`, kernels are only written to that directory, and the driver runs none.

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum Result { SUCCESS = 0, INVALID_OPTION = 5, COMPILATION = 6 };

constexpr int ARCHITECTURES[] = {75, 80, 90};

struct Program {
    std::string source, log, image;
};

std::string directory;
void* real_nvrtc = nullptr;
std::mutex history_lock;
std::vector<std::string> history;

template <typename... Arguments> int call_real(const char* name, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(real_nvrtc, name))(arguments...);
}

bool compiles_for_gpus(Program& program, std::vector<const char*> options) {
    // This only has to find errors. `cargo test --test cuda` looks at optimised code.
    int major = 0, minor = 0;
    call_real("nvrtcVersion", &major, &minor);
    if (major >= 13) options.push_back("--Ofast-compile=max");
    options.push_back(nullptr);
    for (const char* architecture : {"--gpu-architecture=sm_75", "--gpu-architecture=sm_90"}) {
        options.back() = architecture;
        void* real = nullptr;
        call_real("nvrtcCreateProgram", &real, program.source.c_str(), "kernel.cu", 0, nullptr, nullptr);
        const int status = call_real("nvrtcCompileProgram", real, int(options.size()), options.data());
        size_t size = 0;
        call_real("nvrtcGetProgramLogSize", real, &size);
        program.log.resize(size);
        call_real("nvrtcGetProgramLog", real, program.log.data());
        call_real("nvrtcDestroyProgram", &real);
        if (status != SUCCESS) return false;
    }
    return true;
}

std::string quoted(const std::string& word) {
    std::string text = "'";
    for (char letter : word) text += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
    return text + "'";
}

// The sanitizer's flags make every load and store call the driver, which checks its bounds.
bool compiles_for_host(Program& program) {
    const std::string stem = program.image + "." + std::to_string(getpid()) + "." + std::to_string(gettid());
    const bool has_barriers = program.source.find("__syncthreads") != std::string::npos;
    std::ofstream(stem + ".cpp")
        << "#include \"device.h\"\n" << program.source
        << "\nextern \"C\" void simulated_entry(void** parameters) { simulated_call(run, parameters); }"
        << "\nextern \"C\" { bool simulated_has_barriers = " << has_barriers << "; }"
        << "\nextern \"C\" { unsigned long simulated_parameter_bytes = simulated_size(run); }\n";
    // Like NVRTC, the host compiler may fuse a product into a sum.
#ifdef __x86_64__
    const std::string fusing = __builtin_cpu_supports("fma") ? " -mfma" : "";
#else
    const std::string fusing;
#endif
    const std::string command =
        "g++" + fusing + " -ffp-contract=fast -fexpensive-optimizations -std=c++17 -O1 -pipe -shared -fPIC -nostdlib -Wl,-Bsymbolic -fsanitize=kernel-address "
        "--param asan-instrumentation-with-call-threshold=0 --param asan-stack=0 --param asan-globals=0 " +
        quoted(stem + ".cpp") + " " + quoted(directory + "/libcuda.so") + " -lm -o " + quoted(stem) +
        " 2> " + quoted(stem + ".log");
    const bool built = std::system(command.c_str()) == 0;
    std::ostringstream log;
    log << std::ifstream(stem + ".log").rdbuf();
    program.log = log.str();
    // Renaming is atomic, so another process never loads half a file.
    if (built) std::filesystem::rename(stem, program.image);
    for (const char* suffix : {".cpp", ".log"}) std::filesystem::remove(stem + suffix);
    return built;
}

}  // namespace

extern "C" {

// Returns whether the real NVRTC was found.
bool simulated_configure(const char* build_directory, const char* real_library) {
    directory = build_directory;
    real_nvrtc = dlopen(real_library, RTLD_NOW | RTLD_LOCAL);
    return real_nvrtc != nullptr;
}

// How many programs have been compiled whose source has this text.
long simulated_compilations(const char* text) {
    const std::lock_guard guard(history_lock);
    return std::ranges::count_if(history, [&](const std::string& source) { return source.find(text) != source.npos; });
}

// No real NVRTC has this version, so no real one takes these images from a cache.
Result nvrtcVersion(int* major, int* minor) {
    *major = *minor = 0;
    return SUCCESS;
}

// Every simulated GPU gets machine code.
Result nvrtcGetPTXSize(Program*, size_t*) { return INVALID_OPTION; }
Result nvrtcGetPTX(Program*, char*) { return INVALID_OPTION; }

Result nvrtcGetNumSupportedArchs(int* count) {
    *count = std::size(ARCHITECTURES);
    return SUCCESS;
}

Result nvrtcGetSupportedArchs(int* architectures) {
    std::ranges::copy(ARCHITECTURES, architectures);
    return SUCCESS;
}

Result nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char**, const char**) {
    *program = new Program{source, "", ""};
    return SUCCESS;
}

Result nvrtcDestroyProgram(Program** program) {
    delete *program;
    return SUCCESS;
}

Result nvrtcCompileProgram(Program* program, int count, const char** given) {
    std::vector<const char*> options(given, given + count);
    if (std::erase_if(options, [](std::string option) { return option == "--gpu-architecture=sm_90"; }) != 1) {
        return INVALID_OPTION;
    }
    if (const char* sources = std::getenv("SIMULATED_CUDA_SOURCES")) {
        const size_t name = std::hash<std::string>()(program->source);
        std::ofstream(std::string(sources) + "/" + std::to_string(name) + ".cu") << program->source;
        return SUCCESS;
    }
    {
        const std::lock_guard guard(history_lock);
        history.push_back(program->source);
    }
    std::string key = program->source + (real_nvrtc ? "checked" : "unchecked");
    for (const char* option : options) key += option;
    program->image = directory + "/" + std::to_string(std::hash<std::string>()(key)) + ".so";
    const bool built = std::filesystem::exists(program->image) ||
                       ((!real_nvrtc || compiles_for_gpus(*program, options)) && compiles_for_host(*program));
    return built ? SUCCESS : COMPILATION;
}

Result nvrtcGetProgramLogSize(Program* program, size_t* size) {
    *size = program->log.size() + 1;
    return SUCCESS;
}

Result nvrtcGetProgramLog(Program* program, char* log) {
    std::strcpy(log, program->log.c_str());
    return SUCCESS;
}

Result nvrtcGetCUBINSize(Program* program, size_t* size) {
    *size = program->image.size() + 1;
    return SUCCESS;
}

Result nvrtcGetCUBIN(Program* program, char* image) {
    std::strcpy(image, program->image.c_str());
    return SUCCESS;
}
}
