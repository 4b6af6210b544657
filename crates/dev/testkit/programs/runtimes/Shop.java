import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Works for so many milliseconds of CPU time, in small calls, collections, intrinsics and exceptions. */
public class Shop {
    static long sink;

    interface Price {
        long of(long amount);
    }

    static long checksum(Price[] prices) {
        long sum = 0;
        for (int turn = 0; turn < 200_000; turn++) sum += prices[turn % prices.length].of(sum);
        return sum;
    }

    static long index() {
        Map<String, List<Integer>> words = new HashMap<>();
        for (int turn = 0; turn < 10_000; turn++) words.computeIfAbsent("word" + turn % 997, key -> new ArrayList<>()).add(turn);
        return words.values().stream().mapToLong(List::size).sum();
    }

    static long copy(int depth) {
        if (depth > 0) return copy(depth - 1) + 1;
        byte[] from = new byte[1 << 16], to = new byte[1 << 16];
        for (int turn = 0; turn < 100; turn++) System.arraycopy(from, turn, to, 0, 60_000);
        try {
            return Long.parseLong("no number");
        } catch (NumberFormatException refused) {
            return to.length;
        }
    }

    static void serve(long milliseconds) {
        Price[] prices = {amount -> amount + 1, amount -> amount * 3, amount -> amount ^ 5, amount -> amount >> 1};
        while (ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime() < milliseconds * 1_000_000)
            sink += checksum(prices) + index() + copy(20);
    }

    static void rest() throws InterruptedException {
        Thread.sleep(400);
    }

    public static void main(String[] arguments) throws InterruptedException {
        System.out.println("ready");
        serve(Long.parseLong(arguments[0]));
        rest();
    }
}
