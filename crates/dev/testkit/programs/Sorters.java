import java.io.File;
import java.util.TreeMap;

/** Threads that check their own work, and make garbage, until there is a file named "stop". */
public class Sorters {
    static long sort() {
        TreeMap<Integer, String> map = new TreeMap<>();
        for (int i = 0; i < 3000; i++) {
            map.put(i * 7919 % 10007, Integer.toString(i));
        }
        long sum = 0;
        for (String text : map.values()) {
            sum = sum * 31 + text.hashCode();
        }
        return sum;
    }

    public static void main(String[] words) throws InterruptedException {
        long expected = sort();
        for (int i = 0; i < 2; i++) {
            Thread thread = new Thread(() -> {
                while (sort() == expected) {
                    Thread.yield();
                }
                Runtime.getRuntime().halt(9);
            });
            thread.setDaemon(true);
            thread.start();
        }
        System.out.println("ready");
        while (!new File("stop").exists()) {
            Thread.sleep(5);
        }
        System.out.println("ok");
    }
}
