/* What firmware needs of a board, and a board of firmware. */
#define KEPT __attribute__((noipa))

extern volatile unsigned sink;

int main(void);
void power_off(void);
void print(char);
void say(unsigned number, char end);
/* By a timer of the board's. It wraps. */
unsigned now_ns(void);
/* Raises an interrupt in whose handler another is raised. */
void nest_interrupts(void);
void outer_work(void);
void inner_work(void);
