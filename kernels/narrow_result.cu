    // A 16-bit result.
    unsigned* memory0;

    INLINE unsigned result_word(int index) const { return memory0[index]; }

    INLINE void store_half(int address, unsigned bits) const {
        reinterpret_cast<unsigned short*>(memory0)[address] = bits;
    }
