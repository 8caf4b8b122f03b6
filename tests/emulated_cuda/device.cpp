// Two CUDA devices for torch's CPU build. Their memory is the host's, and the CPU's kernels compute on it.
// All else is torch's own: the dispatcher, autocast, device guards and autograd's thread for each device.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>

namespace {

using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IntArrayRef, c10::IValue, c10::Stream;

constexpr DeviceIndex DEVICES = 2;
thread_local DeviceIndex current_index = 0;
thread_local c10::StreamId current_stream = 0;
std::atomic<bool> waits_are_errors = false;
c10::GeneratorImpl* device_generator = nullptr;

Device current() { return {c10::kCUDA, current_index}; }

// --- Memory

// Never destroyed, because tensors are freed until the process ends.
auto& lock = *new std::recursive_mutex;
auto& pinned_blocks = *new std::set<const void*>;
auto& device_blocks = *new std::map<const void*, std::pair<DeviceIndex, size_t>>;
size_t allocated[DEVICES] = {}, most_allocated[DEVICES] = {};

// A copy between pinned memory and a device that the host has not waited for.
struct Transfer {
  size_t number;
  c10::StreamId stream;
  bool is_download;
  Tensor pinned, values;
};
auto& transfers = *new std::deque<Transfer>;
size_t transfers_started = 0;

struct Allocator : c10::Allocator {
  const bool is_pinned;
  explicit Allocator(bool is_pinned) : is_pinned(is_pinned) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes ? ::operator new(bytes, std::align_val_t(512)) : nullptr;
    if (block) std::memset(block, 0xFF, bytes);  // NaN in every floating-point dtype
    std::lock_guard held(lock);
    if (block && is_pinned) pinned_blocks.insert(block);
    if (block && !is_pinned) {
      device_blocks[block] = {current_index, bytes};
      most_allocated[current_index] = std::max(most_allocated[current_index], allocated[current_index] += bytes);
    }
    return {block, block, release, is_pinned ? Device(c10::kCPU) : current()};
  }
  static void release(void* block) {
    std::lock_guard held(lock);
    pinned_blocks.erase(block);
    if (auto entry = device_blocks.extract(block)) allocated[entry.mapped().first] -= entry.mapped().second;
    ::operator delete(block, std::align_val_t(512));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
auto& device_allocator = *new Allocator(false);
auto& pinned_allocator = *new Allocator(true);

bool is_pinned(const void* block) {
  std::lock_guard held(lock);
  return pinned_blocks.contains(block);
}

size_t bytes_needed(const Tensor& t) {
  return t.numel() ? at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset()) : 0;
}

void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard guard(storage->device());
  c10::DataPtr block = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(block.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(block));
  storage->set_nbytes(bytes);
}

// The same memory as a CPU tensor. As for a real kernel, only a write ends a storage's copy-on-write.
Tensor on_host(const Tensor& t, bool writes = true) {
  if (!t.is_cuda()) return t;
  TORCH_CHECK(bytes_needed(t) <= t.storage().nbytes(), "CUDA error: an illegal memory access was encountered");
  c10::DataPtr borrowed(writes ? t.storage().mutable_data() : const_cast<void*>(t.storage().data()), c10::kCPU);
  c10::Storage storage({}, t.storage().nbytes(), std::move(borrowed), c10::GetAllocator(c10::kCPU), true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKey::CPU, t.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  alias._set_conj(t.is_conj());
  alias._set_neg(t.is_neg());
  return alias;
}

// --- Waiting for the device

struct Event {
  size_t after = SIZE_MAX;  // so many transfers
  std::optional<c10::StreamId> stream;
};

void finish_transfers(const Event& event = {}) {
  std::vector<Transfer> ended;
  {
    std::lock_guard held(lock);
    std::erase_if(transfers, [&](const Transfer& one) {
      bool ends = one.number < event.after && event.stream.value_or(one.stream) == one.stream;
      return ends && (ended.push_back(one), true);
    });
  }
  for (auto& [number, stream, is_download, pinned, values] : ended) {
    if (is_download) pinned.copy_(values);
    TORCH_CHECK(is_download || !std::memcmp(pinned.contiguous().const_data_ptr(), values.const_data_ptr(), values.nbytes()),
                "The host wrote to pinned memory while the device was copying from it");
  }
}

void wait_for_device(const std::string& cause) {
  TORCH_CHECK(!waits_are_errors, "called a synchronizing CUDA operation: ", cause);
  finish_transfers();
}

// --- The kernels that know of memory

using Dtype = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Format = std::optional<at::MemoryFormat>;

Tensor empty(IntArrayRef sizes, Dtype dtype, Layout, std::optional<Device> device, std::optional<bool>, Format format) {
  c10::DeviceGuard guard(device.value_or(current()));
  c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    IntArrayRef sizes, IntArrayRef strides, Dtype dtype, Layout, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(current()));
  c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, keys, c10::dtype_or_default(dtype));
}

void reshape(const Tensor& t, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = t.unsafeGetTensorImpl();
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  if (bytes_needed(t) > t.storage().nbytes()) resize_storage(t.storage().unsafeGetStorageImpl(), bytes_needed(t));
}

const Tensor& resize(const Tensor& t, IntArrayRef sizes, Format) {
  if (t.sizes() != sizes) reshape(t, sizes, {});
  return t;
}

Tensor& set_storage(Tensor& t, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == t.device(), "A tensor on ", t.device(), " got a storage on ", storage.device());
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  t.unsafeGetTensorImpl()->set_storage_offset(offset);
  reshape(t, sizes, strides);
  return t;
}

Tensor& set_nothing(Tensor& t) { return t.set_(t.new_empty(0)); }

// Only a copy from or to pinned memory can go on in the background. It ends when the host waits for it.
Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) return to;
  if (const Tensor& host = to.is_cpu() ? to : from; non_blocking && is_pinned(host.storage().data())) {
    Tensor values = on_host(from, false).clone(at::MemoryFormat::Contiguous);
    std::lock_guard held(lock);
    transfers.push_back({transfers_started++, current_stream, to.is_cpu(), host.tensor_data(), values});
    if (to.is_cpu()) return to;
  }
  if (to.numel() && (to.is_cpu() || (from.is_cpu() && !non_blocking))) wait_for_device("a blocking copy");
  on_host(to).copy_(on_host(from, false));
  return to;
}

// --- All other kernels

// Random operations draw from the CPU's default generator, so the device's state stands in for its own meanwhile.
void exchange_generators() {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor state = host.get_state();
  host.set_state(Tensor(device_generator->get_state()));
  device_generator->set_state(*state.unsafeGetTensorImpl());
}

// Applies `change` to a tensor, or to each of a list.
IValue with_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& entry : value.toListRef()) changed.push_back(with_tensors(entry, change));
  return changed;
}

bool reads_values(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  if (op.schema().name() != "aten::index") {
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  }
  auto is_mask = [](const IValue& index) { return index.isTensor() && index.toTensor().dtype() == at::kBool; };
  return std::ranges::any_of(arguments[1].toListRef(), is_mask);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if ((alias && !alias->isWrite()) || name == "aten::set_" || name == "aten::is_set_to") {
    return op.callBoxedForDispatchKey(DispatchKey::CPU, *stack);  // which touches no values
  }
  const size_t first = stack->size() - schema.arguments().size();
  if (reads_values(op, c10::ArrayRef(*stack).slice(first))) wait_for_device(name);

  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> aliases;  // an argument, and the same on the host
  for (size_t i = first; i < stack->size(); ++i) {
    IValue& argument = (*stack)[i];
    const bool are_indices = argument.isOptionalTensorList();
    const auto* aliasing = schema.arguments()[i - first].alias_info();
    if (argument.isDevice()) device = std::exchange(argument, Device(c10::kCPU)).toDevice();
    argument = with_tensors(argument, [&](const Tensor& t) {
      if (t.is_cpu() && (are_indices || !t.dim())) return t;
      TORCH_CHECK(t.is_cuda() && device.value_or(t.device()) == t.device(),
                  "Expected all tensors to be on the same device, but ", name, " got one on ", t.device());
      device = t.device();
      return aliases.emplace_back(t, on_host(t, aliasing && aliasing->isWrite())).second;
    });
  }

  const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  if (is_random) exchange_generators();
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  if (is_random) exchange_generators();

  for (auto& [argument, host] : aliases) {
    if (host.sizes() == argument.sizes()) continue;
    reshape(argument, host.sizes(), host.strides());  // an `out=` that the kernel has resized
    if (host.const_data_ptr() != argument.const_data_ptr()) on_host(argument).copy_(host);
  }
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = with_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [argument, host] : aliases) {
        if (host.is_same(result)) return argument;
      }
      Tensor moved = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {});
      on_host(moved).copy_(result);
      return moved;
    });
  }
}

// --- What torch asks about devices. On all streams, every kernel has run already.

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return current(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICES, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = current();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, device.has_index() ? device : current(), current_stream);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, getStream(device).device()); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> made = 0;
    return Stream(Stream::UNSAFE, getStream(device).device(), ++made);
  }
  Stream exchangeStream(Stream stream) const override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_stream, stream.id()));
  }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    std::lock_guard held(lock);
    delete static_cast<Event*>(std::exchange(*event, new Event{transfers_started, stream.id()}));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  void synchronizeEvent(void* event) const override {
    if (event) finish_transfers(*static_cast<Event*>(event));
  }
  void synchronizeStream(const Stream&) const override { wait_for_device("synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device("synchronize"); }
};

}  // namespace

namespace at {

struct EmulatedHooks : CUDAHooksInterface {
  explicit EmulatedHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  bool isPinnedPtr(const void* block) const override { return ::is_pinned(block); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};

C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, EmulatedHooks)

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_", set_nothing);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("copy_", copy);
  library.impl("record_stream", [](Tensor&, Stream) {});

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getRegistrationsForDispatchKey(DispatchKey::CPU)) {
    if (name.getNamespace() != "aten" || dispatcher.findOp(name)->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

extern "C" {
void emulated_resize_storage(c10::StorageImpl* storage, size_t bytes) { resize_storage(storage, bytes); }
void emulated_set_generator(c10::GeneratorImpl* generator) { device_generator = generator; }
size_t emulated_allocated(DeviceIndex index) { return allocated[index]; }
size_t emulated_most_allocated(DeviceIndex index) { return most_allocated[index]; }
void emulated_reset_most_allocated(DeviceIndex index) { most_allocated[index] = allocated[index]; }
size_t emulated_copies_in_background() {
  std::lock_guard held(lock);
  return std::ranges::count_if(transfers, [](const Transfer& one) { return one.stream != 0; });
}
void emulated_forbid_waits(bool forbidden) { waits_are_errors = forbidden; }
}
