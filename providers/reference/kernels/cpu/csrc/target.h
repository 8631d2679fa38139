/* Compiles the functions between BEGIN_TARGET and END_TARGET for the given processor features,
   so that one build with no special flags holds every instruction set. */
#pragma once

#define PRAGMA(text) _Pragma(#text)
#if defined(BEGIN_TARGET)
/* The tests bring their own, with instructions in software. */
#elif defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define BEGIN_ARM_TARGET(for_clang, for_gcc) BEGIN_TARGET(for_clang)
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define BEGIN_ARM_TARGET(for_clang, for_gcc) BEGIN_TARGET(for_gcc)
#define END_TARGET PRAGMA(GCC pop_options)
#endif
