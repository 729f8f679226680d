// A graph that can be built again on other inputs. It is mx::compile without the fusing, which would call a compiler.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "mlx/primitives.h"

namespace mx = mlx::core;

class Recording {
 public:
  // The outputs are a lazy function of the inputs, which are placeholders. Any other finished array is a constant.
  Recording(const std::vector<mx::array>& inputs, const std::vector<mx::array>& outputs) : count_(inputs.size()) {
    std::unordered_map<std::uintptr_t, size_t> slots;
    for (size_t i = 0; i < inputs.size(); i++) slots[inputs[i].id()] = i;
    for (const mx::array& output : outputs) results_.push_back(record(output, slots));
  }

  std::vector<mx::array> replay(std::vector<mx::array> arrays) const {
    arrays.reserve(count_);
    const auto pick = [&](const std::vector<size_t>& slots) {
      std::vector<mx::array> picked;
      for (const size_t slot : slots) picked.push_back(arrays.at(slot));
      return picked;
    };
    for (const Step& step : steps_) {
      if (step.constant) arrays.push_back(*step.constant);
      if (!step.primitive) continue;
      for (mx::array& made : mx::array::make_arrays(step.shapes, step.dtypes, step.primitive, pick(step.inputs)))
        arrays.push_back(std::move(made));
    }
    return pick(results_);
  }

 private:
  struct Step {
    std::optional<mx::array> constant;
    std::shared_ptr<mx::Primitive> primitive;
    std::vector<size_t> inputs;
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
  };

  // The array's index among all the arrays of a replay.
  size_t record(const mx::array& array, std::unordered_map<std::uintptr_t, size_t>& slots) {
    if (const auto found = slots.find(array.id()); found != slots.end()) return found->second;
    Step step;
    if (array.status() != mx::array::unscheduled) {
      step.constant = array;
      slots[array.id()] = count_++;
    } else {
      step.primitive = array.primitive_ptr();
      if (!step.primitive) throw std::invalid_argument("The graph has a placeholder that is not among its inputs.");
      for (const mx::array& input : array.inputs()) step.inputs.push_back(record(input, slots));
      for (const mx::array& output : array.outputs()) {
        step.shapes.push_back(output.shape());
        step.dtypes.push_back(output.dtype());
        slots[output.id()] = count_++;
      }
    }
    steps_.push_back(std::move(step));
    return slots[array.id()];
  }

  size_t count_;
  std::vector<Step> steps_;
  std::vector<size_t> results_;
};
