/** Code that the JVM compiles, deoptimises and patches, with faults that it turns into exceptions. */
public final class Hot {
    private Hot() {}

    private static int length(String text) {
        try {
            return text.length();
        } catch (NullPointerException error) {
            return -1;
        }
    }

    private static long work(int seed) {
        long sum = 0;
        for (int round = 0; round < 300_000; round++) {
            sum = sum * 31 + length(round % 100_000 == 99_999 ? null : Integer.toString(round + seed));
        }
        return sum;
    }

    /** Prints two sums. */
    public static void main(String[] words) throws InterruptedException {
        long[] other = new long[1];
        Thread thread = new Thread(() -> other[0] = work(7));
        thread.start();
        long own = work(1);
        System.gc();
        thread.join();
        System.out.println(own + " " + other[0]);
    }
}
