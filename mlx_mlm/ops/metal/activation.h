namespace mlm {

// The value (x) and the derivative (y) of an activation. FUNCTION is an index into the table of activation.py.
template <int FUNCTION>
inline float2 activation(float x) {
  if (FUNCTION == 0) {
    // GELU, by formula 7.1.26 of Abramowitz and Stegun. Its error is under 1e-7, and one exponential serves both.
    const float gaussian = power_of_two(-0.5f * LOG2_E * x * x);
    const float t = 1.0f / (1.0f + 0.231641888f * metal::abs(x));
    const float series = 0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f)));
    const float tail = t * series * gaussian;
    const float factor = x < 0.0f ? tail : 1.0f - tail;
    return float2(x * factor, factor + 0.398942280f * x * gaussian);
  }
  if (FUNCTION == 2) {
    return float2(x < 0.0f ? 0.0f : x, x > 0.0f ? 1.0f : 0.0f);
  }
  // x * sigmoid(linear * x + cubic * x^3): GELU's tanh form, or SiLU.
  const float linear = FUNCTION == 1 ? 1.59576912f : 1.0f;
  const float cubic = FUNCTION == 1 ? 0.0713548163f : 0.0f;
  const float small = power_of_two(-LOG2_E * metal::abs(x * (linear + cubic * x * x)));
  const float large = 1.0f / (1.0f + small);
  const float factor = x < 0.0f ? small * large : large;
  return float2(x * factor, factor + small * large * large * x * (linear + 3.0f * cubic * x * x));
}

}  // namespace mlm
