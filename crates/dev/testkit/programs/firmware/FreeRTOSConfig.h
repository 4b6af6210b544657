#define configUSE_PREEMPTION 1
#define configUSE_MUTEXES 1
#define configUSE_IDLE_HOOK 1
#define configUSE_TICK_HOOK 1
#define configTICK_RATE_HZ 1000
#define configMAX_PRIORITIES 4
#define configMINIMAL_STACK_SIZE 256
#define configTOTAL_HEAP_SIZE 32768
#define configTICK_TYPE_WIDTH_IN_BITS TICK_TYPE_WIDTH_32_BITS
#define INCLUDE_uxTaskGetStackHighWaterMark 1
#define INCLUDE_vTaskDelay 1
#define INCLUDE_vTaskDelete 1
#define INCLUDE_vTaskPrioritySet 1
#define INCLUDE_vTaskSuspend 1
#define INCLUDE_xTaskDelayUntil 1
#ifdef __riscv
#define configCPU_CLOCK_HZ 10000000
#define configMTIME_BASE_ADDRESS 0x200bff8
#define configMTIMECMP_BASE_ADDRESS 0x2004000
#define configISR_STACK_SIZE_WORDS 256
#define configUSE_PORT_OPTIMISED_TASK_SELECTION 0
#else
#define configCPU_CLOCK_HZ 25000000
#define configMAX_SYSCALL_INTERRUPT_PRIORITY 0xa0
#define configCHECK_HANDLER_INSTALLATION 0
#endif
