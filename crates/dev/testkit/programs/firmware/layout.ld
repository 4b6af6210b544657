/* The emulator loads data in place, and memory starts out as zeros. */
ENTRY(reset)
SECTIONS {
    .text CODE : { KEEP(*(.first)) *(.text*) *(.rodata* .srodata*) }
    .data (DEFINED(DATA) ? DATA : ALIGN(4096)) : { *(.data* .sdata*) }
    .bss : { *(.sbss* .bss*) *(COMMON) . = ALIGN(16) + 16384; stack_top = .; }
    /DISCARD/ : { *(.note* .eh_frame) }
}
