// Runs the CPU kernel once. Its input is a block of memory's address and size in the caller, the
// arguments, which point into that block, and the block itself. Its output is the block.
#include <cstdio>
#include <cstdlib>

#include "cpu/readout.h"

int main() {
  struct {
    intptr_t address, size;
    ulens::ReadoutArgs args;
  } given;
  if (std::fread(&given, sizeof given, 1, stdin) != 1) return 1;
  void* block = std::aligned_alloc(64, given.size);
  if (std::fread(block, given.size, 1, stdin) != 1) return 1;

  const intptr_t shift = reinterpret_cast<intptr_t>(block) - given.address;
  const auto move = [&]<class T>(T*& pointer) {
    if (pointer) pointer = reinterpret_cast<T*>(reinterpret_cast<intptr_t>(pointer) + shift);
  };
  ulens::ReadoutArgs& args = given.args;
  move(args.logits.data), move(args.tokens.data), move(args.places.data), move(args.out);
  move(args.first_choices), move(args.scores.data), move(args.temperatures.data);
  for (ulens::Space& space : args.spaces) move(space.states.data), move(space.basis);

  ulens::cpu::readout(args, ulens::cpu::kernel_for(args.logits.width, -1), 1);
  std::fwrite(block, given.size, 1, stdout);
}
