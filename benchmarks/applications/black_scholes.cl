// The prices of a European call and put.

// The normal distribution function, by formula 26.2.17 of Abramowitz and Stegun.
float normal(float d) {
    float t = 1 / (1 + 0.2316419f * fabs(d));
    float series = t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    float tail = 0.39894228f * exp(-0.5f * d * d) * series;
    return d > 0 ? 1 - tail : tail;
}

kernel void black_scholes(global float2 *prices, global const float *spots, global const float *strikes,
                          global const float *years, int options, float rate, float volatility) {
    int i = get_global_id(0);
    if (i >= options) return;
    float spot = spots[i], strike = strikes[i], time = years[i], spread = volatility * sqrt(time);
    float d = (log(spot / strike) + (rate + 0.5f * volatility * volatility) * time) / spread;
    float discounted = strike * exp(-rate * time), call = spot * normal(d) - discounted * normal(d - spread);
    prices[i] = (float2)(call, call - spot + discounted);
}
