// Loads a checkpoint with the program's own allocator and stream, allocating each tensor while the
// earlier ones are being filled.
//
//     c++ own_allocator.cpp $(pkg-config --cflags --libs tensorduct) -lcuda -o own_allocator
//     ./own_allocator model.safetensors
#include <cstdio>
#include <cuda.h>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <tensorduct.h>

namespace {

void check(CUresult result) {
    if (result != CUDA_SUCCESS)
        throw std::runtime_error("CUDA error " + std::to_string(result));
}

void check(duct_status status, const duct_error &error) {
    if (status != DUCT_OK)
        throw std::runtime_error(error.message);
}

// Never leaves a load running, even when an exception ends it early.
class Load {
  public:
    explicit Load(duct_checkpoint *checkpoint) {
        check(duct_loader_create(checkpoint, nullptr, &loader, &error), error);
    }
    Load(const Load &) = delete;
    Load &operator=(const Load &) = delete;
    ~Load() {
        duct_future_cancel(finish());
        duct_future_wait(future, nullptr);
        duct_future_release(future);
    }
    void add(const duct_request &request) {
        check(duct_loader_add(loader, &request, 1, &error), error);
    }
    const duct_report &wait() {
        check(duct_future_wait(finish(), &error), error);
        return *duct_future_report(future);
    }

  private:
    duct_future *finish() {
        return future ? future : future = duct_loader_finish(loader);
    }
    duct_loader *loader = nullptr;
    duct_future *future = nullptr;
    duct_error error{};
};

std::map<std::string, CUdeviceptr> load_weights(const char *path, CUstream stream) {
    duct_error error;
    duct_checkpoint *opened = nullptr;
    check(duct_checkpoint_open(path, nullptr, &opened, &error), error);
    std::unique_ptr<duct_checkpoint, void (*)(duct_checkpoint *)> checkpoint(opened,
                                                                             duct_checkpoint_close);
    std::map<std::string, CUdeviceptr> weights;
    Load load(opened);
    for (size_t index = 0; index < duct_checkpoint_count(opened); index++) {
        const duct_tensor *tensor = duct_checkpoint_tensor(opened, index);
        if (tensor->nbytes == 0)
            continue;
        // This memory is ours only once the stream gets here, and tensorduct waits for that.
        check(cuMemAllocAsync(&weights[tensor->name], tensor->nbytes, stream));
        duct_request request = DUCT_REQUEST_INIT;
        request.name = tensor->name;
        request.data = reinterpret_cast<void *>(weights[tensor->name]);
        request.nbytes = tensor->nbytes;
        request.stream = stream;
        load.add(request);
    }
    const duct_report &report = load.wait();
    std::printf("%zu tensors, %lu bytes in %.3f s\n", weights.size(), report.bytes, report.seconds);
    return weights;
}

} // namespace

int main(int count, char **words) try {
    if (count != 2)
        throw std::runtime_error("usage: own_allocator PATH");
    CUdevice device = 0;
    CUcontext context = nullptr;
    CUstream stream = nullptr;
    check(cuInit(0));
    check(cuDeviceGet(&device, 0));
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxPushCurrent(context));
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    for (const auto &weight : load_weights(words[1], stream)) {
        unsigned char first_byte = 0;
        check(cuMemcpy(reinterpret_cast<CUdeviceptr>(&first_byte), weight.second, 1));
        std::printf("%s starts with 0x%02x\n", weight.first.c_str(), first_byte);
        check(cuMemFree(weight.second));
    }
    check(cuStreamDestroy(stream));
    return 0;
} catch (const std::exception &failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
}
