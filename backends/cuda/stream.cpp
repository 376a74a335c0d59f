#include "cuda/stream.hpp"

namespace sheaf::cuda {
namespace {

class EventMarker final : public Marker {
 public:
  explicit EventMarker(cudaStream_t stream) : stream_(stream) {
    check(cudaEventCreate(&event_), "creating an event");
  }
  ~EventMarker() override { cudaEventDestroy(event_); }
  EventMarker(const EventMarker&) = delete;
  EventMarker& operator=(const EventMarker&) = delete;

  void record() override { check(cudaEventRecord(event_, stream_), "recording an event"); }
  void wait() override { check(cudaEventSynchronize(event_), "waiting for the GPU"); }

  bool is_timed_by_device() const override { return true; }

  double seconds_since(const Marker& earlier) const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, dynamic_cast<const EventMarker&>(earlier).event_, event_),
          "timing the GPU");
    return milliseconds * 1e-3;
  }

 private:
  cudaStream_t stream_;
  cudaEvent_t event_ = nullptr;
};

class StreamGraph final : public Graph {
 public:
  StreamGraph(cudaStream_t stream, cudaGraph_t graph) : stream_(stream) {
    // Messages keep their queue's priority.
    check(cudaGraphInstantiateWithFlags(&executable_, graph, cudaGraphInstantiateFlagUseNodePriority),
          "instantiating a graph");
    check(cudaGraphUpload(executable_, stream), "uploading a graph");
  }
  ~StreamGraph() override { cudaGraphExecDestroy(executable_); }
  StreamGraph(const StreamGraph&) = delete;
  StreamGraph& operator=(const StreamGraph&) = delete;

  void replay() override { check(cudaGraphLaunch(executable_, stream_), "replaying a graph"); }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace

std::unique_ptr<Marker> make_marker(const Context& context) {
  return std::make_unique<EventMarker>(context.stream);
}

std::unique_ptr<Graph> capture(const Context& context, const std::function<void()>& enqueue) {
  check(cudaStreamBeginCapture(context.stream, cudaStreamCaptureModeThreadLocal), "starting a capture");
  std::exception_ptr failure;
  try {
    enqueue();
  } catch (...) {
    failure = std::current_exception();  // the stream must leave capture mode first
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(context.stream, &graph);
  const std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)> owner(graph, cudaGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  check(status, "capturing a graph");
  std::size_t nodes = 0;
  check(cudaGraphGetNodes(graph, nullptr, &nodes), "inspecting a graph");
  if (nodes == 0) throw Error("a captured graph is empty: its work went to another stream");
  return std::make_unique<StreamGraph>(context.stream, graph);
}

}  // namespace sheaf::cuda
