// LUX's graph stage in three launches: maps to nodes, then each GCN layer. models/colitis/graph.py is the reference.
//
// The compiler defines GRID, NODES, MAPS, WIDTH, HIDDEN, HALF, THRESHOLD, SIGMA, SPATIAL_WEIGHT and
// COSINE_WEIGHT. A frame has MAPS maps, one for each kind of lesion, and each has an equal run of the nodes.
// A block makes TILE columns of one frame (blockIdx.y), so that a lone frame still spreads over many SMs.
// What all of a frame's blocks need, the regions or the edges, each works out for itself: that is cheaper
// than another launch. Sums are fp32 and in a fixed order, so a frame's result never varies.
#include "intrinsics.cuh"

constexpr int THREADS = 256, TILE = 32, SLICES = THREADS / TILE;
constexpr int CELLS = GRID * GRID, UNLIT = CELLS, RUN = NODES / MAPS;
static_assert(NODES % MAPS == 0, "the maps share the nodes equally");
static_assert(CELLS <= THREADS && NODES <= SLICES && GRID % 2 == 0, "a thread for each cell and each output");

#if !HALF
typedef float real;
__device__ inline float widen(real x) { return x; }
#else
typedef unsigned short real;
__device__ inline float widen(real x) { return to_float(x); }
#endif

// Cells are numbered by 2x2 block, as the reference does, so that equal masses rank alike.
__device__ inline int cell_number(int row, int column) {
  return (row / 2 * (GRID / 2) + column / 2) * 4 + row % 2 * 2 + column % 2;
}
__device__ inline int row_of(int number) { return number / 4 / (GRID / 2) * 2 + number % 4 / 2; }
__device__ inline int column_of(int number) { return number / 4 % (GRID / 2) * 2 + number % 2; }

// Leaves in `labels` the lowest number of each lit cell's 8-connected region, and returns this thread's.
__device__ inline int connect(int* labels, bool lit) {
  const int t = threadIdx.x, row = row_of(t), column = column_of(t);
  int label = lit ? t : UNLIT;
  for (bool changed = true; changed;) {
    if (t < CELLS) labels[t] = label;
    __syncthreads();
    int lowest = label;
    if (lit) {
      for (int r = row - 1; r <= row + 1; ++r)
        for (int c = column - 1; c <= column + 1; ++c)
          if (r >= 0 && r < GRID && c >= 0 && c < GRID) lowest = min(lowest, labels[cell_number(r, c)]);
      lowest = labels[labels[lowest]];  // jumping along the chain shortens a long, thin region
    }
    changed = __syncthreads_or(lowest != label);
    label = lowest;
  }
  return label;
}

// Adds up the slices' shares of a tile. Thread (slice n, column) gets node n's sum.
template <int COUNT>
__device__ inline float gather(const float (&share)[COUNT], float (&partial)[SLICES][COUNT][TILE]) {
  const int slice = threadIdx.x / TILE, lane = threadIdx.x % TILE;
#pragma unroll
  for (int n = 0; n < COUNT; ++n) partial[slice][n][lane] = share[n];
  __syncthreads();
  float sum = 0;
  if (slice < COUNT)
    for (int s = 0; s < SLICES; ++s) sum += partial[s][slice][lane];
  return sum;
}

// Thresholding, connected regions, the heaviest RUN of them, and eq. 5. `x` is (WIDTH, NODES) a frame.
// Here blockIdx.y counts maps, not frames.
extern "C" __global__ void __launch_bounds__(THREADS)
    pool_regions(const real* visual, const float* heat, float* x, float* centroids, float* mass, int* owner, int* zone) {
  __shared__ int labels[CELLS], ranks[CELLS], owners[CELLS];
  __shared__ float heats[CELLS], masses[CELLS], regions[RUN][4], partial[SLICES][RUN][TILE];
  const int t = threadIdx.x, map = blockIdx.y, frame = map / MAPS, first_node = map % MAPS * RUN;
  const int cell = row_of(t) * GRID + column_of(t);

  const float own = t < CELLS ? heat[map * CELLS + cell] : 0;
  if (t < CELLS) heats[cell] = own;
  if (t < RUN * 4) regions[t / 4][t % 4] = 0;
  const int label = connect(labels, t < CELLS && own > THRESHOLD);

  const bool speaks = t < CELLS && label == t;  // a region's first cell speaks for it
  float total = 0;
  int area = 0, columns = 0, rows = 0;
  if (speaks)
    for (int i = t; i < CELLS; ++i)
      if (labels[i] == t) {
        total += heats[row_of(i) * GRID + column_of(i)];
        area += 1, columns += column_of(i), rows += row_of(i);
      }
  if (t < CELLS) masses[t] = total;
  __syncthreads();
  if (speaks) {
    int rank = 0;
    for (int i = 0; i < CELLS; ++i) rank += masses[i] > total || (masses[i] == total && i < t);
    ranks[t] = rank < RUN ? rank : -1;
    if (rank < RUN) regions[rank][0] = total, regions[rank][1] = area, regions[rank][2] = columns, regions[rank][3] = rows;
  }
  __syncthreads();
  if (t < CELLS) owners[cell] = label == UNLIT ? -1 : ranks[label];
  __syncthreads();

  if (blockIdx.x == 0 && t < CELLS) owner[map * CELLS + t] = owners[t] < 0 ? -1 : first_node + owners[t];
  if (blockIdx.x == 0 && t < RUN) {
    // Twice the sums of the cells' centres, so that the thirds are found in whole numbers.
    const int size = regions[t][1], span = 2 * GRID * max(size, 1), node = map * RUN + t;
    const int across = 2 * int(regions[t][2]) + size, down = 2 * int(regions[t][3]) + size;
    mass[node] = regions[t][0];
    zone[node] = 3 * (3 * down / span) + 3 * across / span;
    centroids[2 * node] = float(across) / span, centroids[2 * node + 1] = float(down) / span;
  }

  const int slice = t / TILE, column = blockIdx.x * TILE + t % TILE;
  float share[RUN] = {};
  if (column < WIDTH)
#pragma unroll 8
    for (int i = slice; i < CELLS; i += SLICES) {
      const float value = heats[i] * widen(visual[(size_t(frame) * CELLS + i) * WIDTH + column]);
#pragma unroll
      for (int n = 0; n < RUN; ++n) share[n] += owners[i] == n ? value : 0;
    }
  const float sum = gather(share, partial);
  if (slice < RUN && column < WIDTH)
    x[(frame * WIDTH + column) * NODES + first_node + slice] = sum / fmaxf(regions[slice][1], 1);
}

// Eq. 6 and its symmetric normalisation, from nodes in shared memory.
__device__ inline void weigh_edges(const float* x, const float* centroids, const float* mass, float* edges) {
  constexpr int PAIRS = NODES * NODES, PARTS = THREADS / PAIRS;
  __shared__ float parts[PARTS][PAIRS], dots[PAIRS], weights[PAIRS];
  const int t = threadIdx.x, pair = t % PAIRS, i = pair / NODES, j = pair % NODES;
  if (t / PAIRS < PARTS) {
    float dot = 0;
    for (int k = t / PAIRS; k < WIDTH; k += PARTS) dot += x[k * NODES + i] * x[k * NODES + j];
    parts[t / PAIRS][pair] = dot;
  }
  __syncthreads();
  if (t < PAIRS) {
    float dot = 0;
    for (int part = 0; part < PARTS; ++part) dot += parts[part][t];
    dots[t] = dot;
  }
  __syncthreads();
  if (t < PAIRS) {
    const float dx = centroids[2 * i] - centroids[2 * j], dy = centroids[2 * i + 1] - centroids[2 * j + 1];
    const float cosine = dots[t] * rsqrtf(fmaxf(dots[i * NODES + i], 1e-12f)) * rsqrtf(fmaxf(dots[j * NODES + j], 1e-12f));
    const float weight = SPATIAL_WEIGHT * expf(-(dx * dx + dy * dy) / (SIGMA * SIGMA)) + COSINE_WEIGHT * cosine;
    weights[t] = mass[i] > 0 && mass[j] > 0 ? fmaxf(weight, 0) : 0;
  }
  __syncthreads();
  if (t < PAIRS) {
    float from = 0, to = 0;
    for (int n = 0; n < NODES; ++n) from += weights[i * NODES + n], to += weights[j * NODES + n];
    edges[t] = weights[t] * rsqrtf(fmaxf(from, 1e-12f)) * rsqrtf(fmaxf(to, 1e-12f));
  }
}

template <int INPUTS>
__device__ inline void stage_nodes(float* staged, const float* nodes) {
  for (int i = threadIdx.x; i < INPUTS * NODES; i += THREADS) staged[i] = nodes[blockIdx.y * INPUTS * NODES + i];
  __syncthreads();
}

// Eq. 7 for one tile, as ReLU(A (H W)): mixing after the product needs only the tile's own columns.
template <int INPUTS, int OUTPUTS>
__device__ inline void propagate(const float* staged, const real* weight, const float* edges, float* out) {
  __shared__ float partial[SLICES][NODES][TILE], product[NODES][TILE];
  const int slice = threadIdx.x / TILE, lane = threadIdx.x % TILE, column = blockIdx.x * TILE + lane;
  float share[NODES] = {};
  if (column < OUTPUTS)
#pragma unroll 8
    for (int k = slice; k < INPUTS; k += SLICES) {
      const float w = widen(weight[k * OUTPUTS + column]);
#pragma unroll
      for (int n = 0; n < NODES; ++n) share[n] += staged[k * NODES + n] * w;
    }
  const float sum = gather(share, partial);
  if (slice < NODES) product[slice][lane] = sum;
  __syncthreads();
  if (slice < NODES && column < OUTPUTS) {
    float mixed = 0;
    for (int n = 0; n < NODES; ++n) mixed += edges[slice * NODES + n] * product[n][lane];
    out[(blockIdx.y * OUTPUTS + column) * NODES + slice] = mixed < 0 ? 0 : mixed;  // fmaxf would hide a NaN
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    first_layer(const float* x, const float* centroids, const float* mass, const real* first, float* edges, float* hidden) {
  __shared__ float staged[WIDTH * NODES], own_edges[NODES * NODES];
  const int t = threadIdx.x, frame = blockIdx.y;
  stage_nodes<WIDTH>(staged, x);
  weigh_edges(staged, centroids + frame * NODES * 2, mass + frame * NODES, own_edges);
  propagate<WIDTH, HIDDEN>(staged, first, own_edges, hidden);
  if (blockIdx.x == 0 && t < NODES * NODES) edges[frame * NODES * NODES + t] = own_edges[t];
}

// The nodes' norm, their codes and eq. 8, for one frame. `staged` holds the GCN's output.
__device__ inline void finish(const float* staged, const float* mass, const int* zone, const float* importance,
                              const float* zone_code, const float* rank_code, float* nodes) {
  constexpr int PARTS = THREADS / NODES;
  __shared__ float parts[3][PARTS][NODES], gains[NODES], scores[NODES];
  const int t = threadIdx.x, node = t % NODES;
  if (t / NODES < PARTS) {
    float squares = 0, own = 0, coded = 0;
    for (int k = t / NODES; k < WIDTH; k += PARTS) {
      const float z = staged[k * NODES + node];
      squares += z * z, own += z * importance[k], coded += zone_code[zone[node] * WIDTH + k] * importance[k];
    }
    parts[0][t / NODES][node] = squares, parts[1][t / NODES][node] = own, parts[2][t / NODES][node] = coded;
  }
  __syncthreads();
  if (t < NODES) {
    float squares = 0, own = 0, coded = 0;
    for (int p = 0; p < PARTS; ++p) squares += parts[0][p][t], own += parts[1][p][t], coded += parts[2][p][t];
    gains[t] = rsqrtf(squares / WIDTH + 1e-6f);
    scores[t] = mass[t] > 0 ? gains[t] * own + coded : -1e9f;
  }
  __syncthreads();
  float top = scores[0], sum = 0, alpha[NODES];
  for (int n = 1; n < NODES; ++n) top = fmaxf(top, scores[n]);
#pragma unroll
  for (int n = 0; n < NODES; ++n) sum += alpha[n] = expf(scores[n] - top);
  for (int k = t; k < WIDTH; k += THREADS) {
    float pooled = 0;
#pragma unroll
    for (int n = 0; n < NODES; ++n) {
      const float z = mass[n] > 0 ? staged[k * NODES + n] * gains[n] + zone_code[zone[n] * WIDTH + k] : 0;
      nodes[n * WIDTH + k] = z + rank_code[n * WIDTH + k];
      pooled += alpha[n] * z;
    }
    nodes[NODES * WIDTH + k] = pooled / sum + rank_code[NODES * WIDTH + k];
  }
}

// The second layer. Whichever of a frame's blocks ends last goes on to finish it, and resets `arrived`.
extern "C" __global__ void __launch_bounds__(THREADS)
    second_layer(const float* hidden, const float* edges, const real* second, float* z, unsigned* arrived,
                 const float* mass, const int* zone, const float* importance, const float* zone_code,
                 const float* rank_code, float* nodes) {
  __shared__ float staged[(WIDTH > HIDDEN ? WIDTH : HIDDEN) * NODES];
  const int frame = blockIdx.y;
  stage_nodes<HIDDEN>(staged, hidden);
  propagate<HIDDEN, WIDTH>(staged, second, edges + frame * NODES * NODES, z);
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(arrived + frame, gridDim.x - 1) == gridDim.x - 1)) return;

  __threadfence();
  const volatile float* written = z + frame * WIDTH * NODES;  // by other blocks, so not through this SM's cache
  for (int i = threadIdx.x; i < WIDTH * NODES; i += THREADS) staged[i] = written[i];
  __syncthreads();
  finish(staged, mass + frame * NODES, zone + frame * NODES, importance, zone_code, rank_code,
         nodes + frame * (NODES + 1) * WIDTH);
}
