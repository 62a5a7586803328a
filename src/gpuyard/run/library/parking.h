/* What the agent does: it watches the process's work, parks it and wakes it. */
#pragma once

#include "report.h"

void begin_watching(Obstacle lasting);

/* Called every tick. It takes a whole tick without a call, and no work in flight, to be idle. */
void watch(void);

/* Gives the result to answer with. */
int obey(Order order);

/* Lets interrupted calls through, and closes the gate behind them. */
void tend_gate(void);

Report current_report(void);
