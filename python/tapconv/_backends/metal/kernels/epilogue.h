// output = activation(sum + bias + residual), rounded once.

// In the order of `ACTIVATIONS` in conv.py.
enum Activation { kNone, kRelu, kLeakyRelu, kSilu, kGelu, kGeluTanh };

// PyTorch cannot bind a null pointer, so flags say which buffers are only placeholders.
struct Epilogue {
  int has_bias, has_residual, activation;
};

// The standard normal distribution function, for which Metal has no erfc. With t = 1 / (1 + z / 2), the polynomial is a
// least-squares fit of erfc(z) * exp(z * z) / t for z from 0 to 10.5, with a relative error of 3e-7 in float.
inline float normal_cdf(float x) {
  const float z = (x < 0.0f ? -x : x) * 0.707106781f, t = 1.0f / (1.0f + 0.5f * z);
  const float coefficients[] = {-0.06020521f, 0.289904326f, -0.497749925f, 0.289532691f, -0.0340736806f,
                                0.205633968f, 0.242413431f, 0.282462448f,  0.282081902f};
  float polynomial = 0.0f;
  TAPCONV_UNROLL for (int i = 0; i < 9; ++i) polynomial = polynomial * t + coefficients[i];
  const float tail = 0.5f * t * polynomial * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

// Every activation maps NaN to NaN.
inline float activate(float x, int activation, float slope) {
  switch (activation) {
    case kRelu:
      return x < 0.0f ? 0.0f : x;
    case kLeakyRelu:
      return x < 0.0f ? x * slope : x;
    case kSilu:
      return x / (1.0f + exp(-x));
    case kGelu:
      return x * normal_cdf(x);
    case kGeluTanh:
      return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    default:
      return x;
  }
}

// `at` is the result's place in the output, and so in the residual.
inline Element apply_epilogue(float sum, long at, int channel, const device Element* bias,
                              const device Element* residual, constant Epilogue& epilogue, float slope) {
  if (epilogue.has_bias) sum += float(bias[channel]);
  if (epilogue.has_residual) sum += float(residual[at]);
  return Element(activate(sum, epilogue.activation, slope));
}
