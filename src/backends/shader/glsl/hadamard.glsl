// The Walsh-Hadamard transform by which a quantised cache turns each block of 32 columns. It is its
// own inverse. The shader has defined UNTURNED(pair), which gives two columns from shared memory.

// Columns 2 * pair and 2 * pair + 1 of the transform.
vec2 turned_pair(uint pair) {
    precise vec2 sum = vec2(0);
    [[unroll]] for (uint other = 0; other < 16; other++) {
        vec2 two = UNTURNED((pair & ~15u) + other);
        sum += bitCount(pair & other) % 2 == 0 ? two : -two;
    }
    sum = vec2(sum.x + sum.y, sum.x - sum.y) * 0.176776695;
    return sum;
}
