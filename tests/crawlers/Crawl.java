import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.regex.Pattern;

/** Prints the pages that a page links to, using both of the JDK's clients: java Crawl.java URL */
public class Crawl {
    public static void main(String[] args) throws Exception {
        var start = URI.create(args[0]);
        var page = new String(start.toURL().openStream().readAllBytes());
        var client = HttpClient.newHttpClient();
        for (var links = Pattern.compile("<a href=\"([^\"]+)\"").matcher(page); links.find(); ) {
            var request = HttpRequest.newBuilder(start.resolve(links.group(1))).build();
            System.out.println(client.send(request, BodyHandlers.ofString()).body());
        }
    }
}
