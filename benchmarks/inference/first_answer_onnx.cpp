// ONNX Runtime's quickest first answer: from C++, on a graph that it has optimised before and on prepared
// input. Takes the graph, a file of 3 x 224 x 224 floats and a number of threads, and prints the class.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstdio>
#include <fstream>

int main(int, char** argv) {
  const Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(std::stoi(argv[3])).SetGraphOptimizationLevel(ORT_DISABLE_ALL);
  Ort::Session session(env, argv[1], options);

  std::vector<float> x(3 * 224 * 224);
  std::ifstream(argv[2], std::ios::binary).read(reinterpret_cast<char*>(x.data()), x.size() * sizeof(float));
  const std::int64_t shape[] = {1, 3, 224, 224};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const auto input = Ort::Value::CreateTensor(memory, x.data(), x.size(), shape, 4);
  const char *input_name = "input", *output_name = "logits";
  const auto outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);
  const float* logits = outputs[0].GetTensorData<float>();
  const auto classes = outputs[0].GetTensorTypeAndShapeInfo().GetElementCount();
  std::printf("%td\n", std::max_element(logits, logits + classes) - logits);
}
