/* zydis: lists Zydis's categories, extensions and mnemonics, a line each. Then for every 16 bytes of
 * input it prints those three names of the first instruction. */
#include <Zydis/Zydis.h>
#include <stdio.h>

#define LIST(last, name)                                                                           \
    for (unsigned value = 0; value <= (last); value++)                                             \
    printf("%s%c", name(value), value == (last) ? '\n' : ' ')

int main(void) {
    LIST(ZYDIS_CATEGORY_MAX_VALUE, ZydisCategoryGetString);
    LIST(ZYDIS_ISA_EXT_MAX_VALUE, ZydisISAExtGetString);
    LIST(ZYDIS_MNEMONIC_MAX_VALUE, ZydisMnemonicGetString);
    ZydisDecoder decoder;
    ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    for (unsigned char bytes[16]; fread(bytes, sizeof bytes, 1, stdin) == 1;) {
        ZydisDecodedInstruction it;
        if (ZYAN_FAILED(ZydisDecoderDecodeInstruction(&decoder, NULL, bytes, sizeof bytes, &it)))
            puts("INVALID INVALID invalid");
        else
            printf("%s %s %s\n", ZydisCategoryGetString(it.meta.category), ZydisISAExtGetString(it.meta.isa_ext),
                   ZydisMnemonicGetString(it.mnemonic));
    }
    return 0;
}
